#pragma once

#include <vector>

#include "autotrainer/device/layout.h"
#include "autotrainer/search/parity.h"

namespace autotrainer {

/// Scales each trainable weight by up to `amount`, either way, and the same way each time.
void perturb(const NamedTensors& parameters, double amount);

/// The parameters' gradients, divided by `scale`, in a form that is cheap to keep and compare.
std::vector<GradientSketch> sketch_gradients(const NamedTensors& parameters, double scale = 1);

/// Takes up, while it is held, the memory that Adam's state will need.
std::vector<at::Tensor> room_for_optimizer(const std::vector<at::Tensor>& parameters);

/// A loss scale at which a single fp16 pass neither overflows nor flushes its gradients.
inline constexpr double kProbeLossScale = 256;

}  // namespace autotrainer
