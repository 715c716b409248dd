#pragma once

#include "autotrainer/device/layout.h"
#include "autotrainer/plan/traits.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the traits of a training step on `device` that follow from the model's parameters and
/// from the process's own flags. Each language adds what only it can see.
Traits inspect(const NamedTensors& parameters, c10::Device device);

}  // namespace autotrainer
#pragma GCC visibility pop
