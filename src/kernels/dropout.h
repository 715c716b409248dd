#pragma once

// A kernel for `dropout` that runs above autograd. It gives torch's results bit for bit, in one
// pass, and keeps a byte for each element where torch keeps a number.

#include "kernels/operands.h"

namespace autotrainer::kernels {

Attempt<at::Tensor> dropout(const at::Tensor& input, double chance, bool training);

}  // namespace autotrainer::kernels
