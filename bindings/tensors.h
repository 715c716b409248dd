#pragma once

// Adds torch's conversions between Python and C++ tensors to the common binding header. Every
// binding file that passes tensors includes it.

#include <torch/csrc/utils/pybind.h>

#include "module.h"
