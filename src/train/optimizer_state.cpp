// Visits, saves and loads the state tensors of LibTorch's SGD, Adam, AdamW, RMSprop and Adagrad.

#include "train/optimizer_state.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <unordered_set>

namespace autotrainer {
namespace {

namespace optim = torch::optim;

template <typename T>
constexpr const T* kNo = nullptr;

/// Calls `visit` with a new state of the optimizer's type. Returns false if the type is unknown.
bool with_new_state(const optim::Optimizer& optimizer, const auto& visit) {
  const auto attempt = [&]<typename Kind, typename State>(const Kind* kind, const State* /*type*/) {
    kind = dynamic_cast<const Kind*>(&optimizer);
    if (kind != nullptr) {
      visit(std::make_unique<State>());
    }
    return kind != nullptr;
  };
  return attempt(kNo<optim::SGD>, kNo<optim::SGDParamState>) ||
         attempt(kNo<optim::Adam>, kNo<optim::AdamParamState>) ||
         attempt(kNo<optim::AdamW>, kNo<optim::AdamWParamState>) ||
         attempt(kNo<optim::RMSprop>, kNo<optim::RMSpropParamState>) ||
         attempt(kNo<optim::Adagrad>, kNo<optim::AdagradParamState>);
}

template <typename State>
std::map<std::string, at::Tensor*> tensors_of(State& state) {
  if constexpr (requires { state.exp_avg(); }) {
    return {{"exp_avg", &state.exp_avg()},
            {"exp_avg_sq", &state.exp_avg_sq()},
            {"max_exp_avg_sq", &state.max_exp_avg_sq()}};
  } else if constexpr (requires { state.square_avg(); }) {
    return {{"square_avg", &state.square_avg()},
            {"momentum_buffer", &state.momentum_buffer()},
            {"grad_avg", &state.grad_avg()}};
  } else if constexpr (requires { state.sum(); }) {
    return {{"sum", &state.sum()}};
  } else {
    return {{"momentum_buffer", &state.momentum_buffer()}};
  }
}

/// Calls `visit` with the parameter's state, if it has any.
void with_state(const Optimizer& optimizer, const at::Tensor& parameter, const auto& visit) {
  const auto& states = optimizer.get().state();
  if (const auto found = states.find(parameter.unsafeGetTensorImpl()); found != states.end()) {
    with_new_state(optimizer, [&](const auto& of_type) {
      if (auto* state = dynamic_cast<decltype(of_type.get())>(found->second.get())) {
        visit(*state);
      }
    });
  }
}

}  // namespace

bool is_elementwise(const optim::Optimizer& optimizer) {
  return with_new_state(optimizer, [](const auto& /*state*/) {});
}

void for_each_state(const Optimizer& optimizer,
                    const std::function<void(const at::Tensor&, at::Tensor&)>& visit) {
  std::unordered_set<const void*> seen;  // LibTorch lists a tied parameter once for each name.
  for (const auto& parameter : optimizer.parameters()) {
    if (seen.insert(parameter.unsafeGetTensorImpl()).second) {
      with_state(optimizer, parameter, [&](auto& state) {
        for (const auto& named : tensors_of(state)) {
          visit(parameter, *named.second);
        }
      });
    }
  }
}

void save_state(const Optimizer& optimizer, const NamedTensors& parameters,
                TensorsByName& tensors) {
  for (const auto& parameter : parameters) {
    const auto prefix = "optimizer/" + parameter.first + "/";
    with_state(optimizer, parameter.second, [&](auto& state) {
      for (const auto& [name, tensor] : tensors_of(state)) {
        if (tensor->defined()) {
          tensors[prefix + name] = tensor->to(at::kCPU, false, /*copy=*/true);
        }
      }
      if constexpr (requires { state.step(); }) {
        tensors[prefix + "step"] = at::scalar_tensor(state.step(), at::kLong);
      }
    });
  }
}

void load_state(const Optimizer& optimizer, const NamedTensors& parameters,
                const TensorsByName& tensors) {
  for (const auto& parameter : parameters) {
    const auto prefix = "optimizer/" + parameter.first + "/";
    with_new_state(optimizer, [&](auto state) {
      bool is_saved = false;
      for (const auto& [name, tensor] : tensors_of(*state)) {
        if (tensors.contains(prefix + name)) {
          *tensor = at::empty_like(parameter.second).copy_(tensors.at(prefix + name));
          is_saved = true;
        }
      }
      if constexpr (requires { state->step(); }) {
        state->step(is_saved ? tensors.at(prefix + "step").template item<std::int64_t>() : 0);
      }
      if (is_saved) {
        optimizer.get().state()[parameter.second.unsafeGetTensorImpl()] = std::move(state);
      }
    });
  }
}

}  // namespace autotrainer
