#pragma once

// A kernel for cross-entropy with class indices, which runs above autograd. Its backward pass goes
// straight from the log-probabilities to the logits, where torch first fills a matrix with zeros.

#include "kernels/operands.h"

namespace autotrainer::kernels {

Attempt<at::Tensor> cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                  const OptionalTensor& class_weights, Index reduction,
                                  Index ignored_class, double smoothing);

}  // namespace autotrainer::kernels
