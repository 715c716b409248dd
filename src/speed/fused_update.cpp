// Groups a LibTorch optimizer's parameters and state into calls of ATen's fused kernels.

#include "speed/fused_update.h"

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <stdexcept>
#include <typeinfo>

#include "autotrainer/device/layout.h"
#include "device/accelerator.h"
#include "speed/update_guard.h"

namespace autotrainer {
namespace optim = torch::optim;
namespace {

template <typename State>
State& state_of(optim::Optimizer& optimizer, const at::Tensor& parameter) {
  auto& state = optimizer.state()[parameter.unsafeGetTensorImpl()];
  if (!state) {
    state = std::make_unique<State>();
  }
  return static_cast<State&>(*state);
}

const at::Tensor& ready(at::Tensor& state, const at::Tensor& parameter) {
  if (!state.defined()) {
    state = at::zeros_like(parameter.variable_data());
  }
  match_layout(parameter, state);
  return state;
}

/// Returns the tensors that a parameter's state holds so far.
std::vector<at::Tensor> state_tensors(const optim::Optimizer& optimizer,
                                      const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  const auto* state = found == optimizer.state().end() ? nullptr : found->second.get();
  std::vector<at::Tensor> tensors;
  if (const auto* sgd = dynamic_cast<const optim::SGDParamState*>(state)) {
    tensors = {sgd->momentum_buffer()};
  } else if (const auto* adam = dynamic_cast<const optim::AdamParamState*>(state)) {
    tensors = {adam->exp_avg(), adam->exp_avg_sq(), adam->max_exp_avg_sq()};
  } else if (const auto* adamw = dynamic_cast<const optim::AdamWParamState*>(state)) {
    tensors = {adamw->exp_avg(), adamw->exp_avg_sq(), adamw->max_exp_avg_sq()};
  }
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.defined(); });
  return tensors;
}

}  // namespace

std::string_view FusedUpdate::obstacle_to_step(const optim::Optimizer& optimizer) {
  UpdateGuard guard;
  for (const auto& group : optimizer.param_groups()) {
    for (const auto& parameter : group.params()) {
      if (parameter.grad().defined()) {
        guard.add(parameter, parameter.grad(), state_tensors(optimizer, parameter));
      }
    }
  }
  return guard.obstacle();
}

bool FusedUpdate::supports(const optim::Optimizer& optimizer) {
  const auto& type = typeid(optimizer);  // A subclass may have another update.
  return type == typeid(optim::SGD) || type == typeid(optim::Adam) || type == typeid(optim::AdamW);
}

std::string FusedUpdate::obstacle_to(const optim::Optimizer& optimizer) {
  if (!supports(optimizer)) {
    return "only SGD, Adam and AdamW have fused kernels";
  }
  std::vector<at::Tensor> parameters;
  for (const auto& group : optimizer.param_groups()) {
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  }
  return fusion_obstacle(parameters);
}

FusedUpdate::Hyperparameters FusedUpdate::Hyperparameters::of(
    const optim::OptimizerOptions& options) {
  const auto adam = [](Kind kind, const auto& given) {
    return Hyperparameters{.kind = kind,
                           .weight_decay = given.weight_decay(),
                           .beta1 = std::get<0>(given.betas()),
                           .beta2 = std::get<1>(given.betas()),
                           .eps = given.eps(),
                           .variant = given.amsgrad()};
  };
  if (const auto* given = dynamic_cast<const optim::AdamWOptions*>(&options)) {
    return adam(Kind::adamw, *given);
  }
  if (const auto* given = dynamic_cast<const optim::AdamOptions*>(&options)) {
    return adam(Kind::adam, *given);
  }
  const auto& sgd = dynamic_cast<const optim::SGDOptions&>(options);
  return {.weight_decay = sgd.weight_decay(),
          .beta1 = sgd.momentum(),
          .beta2 = sgd.dampening(),
          .variant = sgd.nesterov()};
}

FusedUpdate::FusedUpdate(optim::Optimizer& optimizer)
    : optimizer_(&optimizer), groups_(optimizer.param_groups().size()) {
  for (std::size_t group = 0; group < groups_; ++group) {
    const auto hyper = Hyperparameters::of(optimizer.param_groups()[group].options());
    for (const auto& parameter : optimizer.param_groups()[group].params()) {
      if (!parameter.grad().defined()) {
        continue;
      }
      if (hyper.kind == Hyperparameters::Kind::sgd) {
        add_sgd(group, hyper, parameter);
      } else if (hyper.kind == Hyperparameters::Kind::adam) {
        add_adam<optim::AdamParamState>(group, hyper, parameter);
      } else {
        add_adam<optim::AdamWParamState>(group, hyper, parameter);
      }
    }
  }
}

FusedUpdate::Bucket& FusedUpdate::bucket_for(std::size_t group, const Hyperparameters& hyper,
                                             std::int64_t steps, const at::Tensor& parameter) {
  auto found = std::ranges::find_if(buckets_, [&](const Bucket& bucket) {
    const auto& first = bucket.parameters.front();
    return bucket.group == group && bucket.steps == steps && first.dtype() == parameter.dtype() &&
           first.device() == parameter.device();
  });
  if (found == buckets_.end()) {
    const auto scalar = at::dtype(at::kFloat).device(parameter.device());
    found = buckets_.insert(found, {.group = group,
                                    .hyper = hyper,
                                    .steps = steps,
                                    .step = at::empty({}, scalar),
                                    .lr = at::empty({}, scalar)});
  }
  found->parameters.push_back(parameter);
  return *found;
}

void FusedUpdate::add_sgd(std::size_t group, const Hyperparameters& hyper,
                          const at::Tensor& parameter) {
  if (hyper.beta1 == 0) {
    bucket_for(group, hyper, 1, parameter);
    return;
  }
  auto& momentum = state_of<optim::SGDParamState>(*optimizer_, parameter).momentum_buffer();
  auto& bucket = bucket_for(group, hyper, momentum.defined() ? 1 : 0, parameter);
  bucket.means.push_back(ready(momentum, parameter));
}

template <typename State>
void FusedUpdate::add_adam(std::size_t group, const Hyperparameters& hyper,
                           const at::Tensor& parameter) {
  auto& state = state_of<State>(*optimizer_, parameter);
  auto& bucket = bucket_for(group, hyper, state.step(), parameter);
  bucket.means.push_back(ready(state.exp_avg(), parameter));
  bucket.squares.push_back(ready(state.exp_avg_sq(), parameter));
  if (hyper.variant) {
    bucket.max_squares.push_back(ready(state.max_exp_avg_sq(), parameter));
  }
}

void FusedUpdate::tick() {
  for (auto& bucket : buckets_) {
    for (const auto& parameter : bucket.parameters) {
      // The count comes from the state, which a step outside a graph may have moved on.
      if (bucket.hyper.kind == Hyperparameters::Kind::adam) {
        bucket.steps = ++state_of<optim::AdamParamState>(*optimizer_, parameter).step();
      } else if (bucket.hyper.kind == Hyperparameters::Kind::adamw) {
        bucket.steps = ++state_of<optim::AdamWParamState>(*optimizer_, parameter).step();
      }
      if (bucket.hyper.kind != Hyperparameters::Kind::sgd) {  // LibTorch's SGD does not mark it.
        mark_changed(parameter);
      }
    }
    bucket.steps += bucket.hyper.kind == Hyperparameters::Kind::sgd ? 1 : 0;
    bucket.step.fill_(bucket.steps);
    bucket.lr.fill_(optimizer_->param_groups()[bucket.group].options().get_lr());
  }
}

void FusedUpdate::launch() const {
  const at::NoGradGuard no_grad;
  for (const auto& bucket : buckets_) {
    launch(bucket);
  }
}

void FusedUpdate::launch(const Bucket& bucket) const {
  std::vector<at::Tensor> grads;
  grads.reserve(bucket.parameters.size());
  for (const auto& parameter : bucket.parameters) {
    const auto& grad = parameter.grad();
    if (!grad.defined() || grad.is_sparse()) {
      throw std::runtime_error("A fused optimizer needs a dense gradient for each parameter.");
    }
    grads.push_back(in_layout_of(parameter, grad));
  }
  const std::vector steps(grads.size(), bucket.step);
  const auto run = [&](const auto& lr) {
    const auto& [kind, decay, beta1, beta2, eps, variant] = bucket.hyper;
    if (kind == Hyperparameters::Kind::sgd) {
      at::_fused_sgd_(bucket.parameters, grads, bucket.means, decay, beta1, lr, beta2, variant,
                      /*maximize=*/false, /*is_first_step=*/bucket.steps == 1);
    } else if (kind == Hyperparameters::Kind::adam) {
      at::_fused_adam_(bucket.parameters, grads, bucket.means, bucket.squares, bucket.max_squares,
                       steps, lr, beta1, beta2, decay, eps, variant, /*maximize=*/false);
    } else {
      at::_fused_adamw_(bucket.parameters, grads, bucket.means, bucket.squares, bucket.max_squares,
                        steps, lr, beta1, beta2, decay, eps, variant, /*maximize=*/false);
    }
  };
  // A graph would freeze a number, so a GPU reads the rate from memory. A CPU keeps all its digits.
  if (bucket.lr.is_cpu()) {
    run(optimizer_->param_groups()[bucket.group].options().get_lr());
  } else {
    run(bucket.lr);
  }
}

at::Tensor FusedUpdate::mean_of(Hyperparameters::Kind kind, const at::Tensor& parameter) const {
  if (optimizer_->state().count(parameter.unsafeGetTensorImpl()) == 0) {
    return {};
  }
  if (kind == Hyperparameters::Kind::sgd) {
    return state_of<optim::SGDParamState>(*optimizer_, parameter).momentum_buffer();
  }
  return kind == Hyperparameters::Kind::adam
             ? state_of<optim::AdamParamState>(*optimizer_, parameter).exp_avg()
             : state_of<optim::AdamWParamState>(*optimizer_, parameter).exp_avg();
}

bool FusedUpdate::is_current() const {
  const auto& groups = optimizer_->param_groups();
  return groups.size() == groups_ && std::ranges::all_of(buckets_, [&](const Bucket& bucket) {
           return Hyperparameters::of(groups[bucket.group].options()) == bucket.hyper &&
                  (bucket.means.empty() ||
                   mean_of(bucket.hyper.kind, bucket.parameters[0]).is_same(bucket.means[0]));
         });
}

}  // namespace autotrainer
