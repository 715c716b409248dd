#pragma once

#include <functional>
#include <map>
#include <string>

#include "autotrainer/device/layout.h"
#include "autotrainer/train/optimizer.h"

namespace autotrainer {

/// Whether its update of an element depends on that element alone, and we know its state:
/// LibTorch's own optimizers but LBFGS, and their subclasses.
bool is_elementwise(const torch::optim::Optimizer& optimizer);

/// Calls `visit(parameter, tensor)` for each tensor of such an optimizer's state.
void for_each_state(const Optimizer& optimizer,
                    const std::function<void(const at::Tensor&, at::Tensor&)>& visit);

using TensorsByName = std::map<std::string, at::Tensor>;

/// Copies such an optimizer's state to the host, under "optimizer/<parameter>/<member>".
void save_state(const Optimizer& optimizer, const NamedTensors& parameters, TensorsByName& tensors);
void load_state(const Optimizer& optimizer, const NamedTensors& parameters,
                const TensorsByName& tensors);

}  // namespace autotrainer
