#pragma once

// Declares uniform access to the state of LibTorch's optimizers, for sharding and checkpoints.

#include <functional>
#include <map>
#include <string>

#include "autotrainer/device/layout.h"
#include "autotrainer/train/optimizer.h"

namespace autotrainer {

/// Returns whether the optimizer updates each element independently and we know its state's layout.
/// That holds for LibTorch's own optimizers except LBFGS, and for their subclasses.
bool is_elementwise(const torch::optim::Optimizer& optimizer);

/// Calls `visit(parameter, tensor)` for each tensor of an elementwise optimizer's state.
void for_each_state(const Optimizer& optimizer,
                    const std::function<void(const at::Tensor&, at::Tensor&)>& visit);

using TensorsByName = std::map<std::string, at::Tensor>;

/// Copies an elementwise optimizer's state to the host, under "optimizer/<parameter>/<member>".
void save_state(const Optimizer& optimizer, const NamedTensors& parameters, TensorsByName& tensors);
void load_state(const Optimizer& optimizer, const NamedTensors& parameters,
                const TensorsByName& tensors);

}  // namespace autotrainer
