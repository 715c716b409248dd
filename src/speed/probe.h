#pragma once

// Utilities for trial steps, which check that settings give the baseline's gradients or that a
// batch fits in memory.

#include <vector>

#include "autotrainer/device/layout.h"
#include "autotrainer/search/parity.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Scales each trainable weight by up to `amount`, either way, and the same way each time.
void perturb(const NamedTensors& parameters, double amount);

/// Returns the parameters' gradients, divided by `scale`, in a form cheap to keep and compare.
std::vector<GradientSketch> sketch_gradients(const NamedTensors& parameters, double scale = 1);

/// Returns the tensors themselves in that form. An undefined one has no sums.
std::vector<GradientSketch> sketch_values(const NamedTensors& tensors);

/// Returns tensors that take up as much memory as Adam's state will need.
std::vector<at::Tensor> room_for_optimizer(const std::vector<at::Tensor>& parameters);

/// A loss scale at which a single fp16 pass neither overflows nor flushes its gradients.
inline constexpr double kProbeLossScale = 256;

}  // namespace autotrainer
#pragma GCC visibility pop
