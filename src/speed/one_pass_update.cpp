// Collects the parameters and state of a LibTorch optimizer for our kernel, behind the usual guard.

#include "speed/one_pass_update.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/rmsprop.h>

#include <algorithm>
#include <typeinfo>

#include "speed/update_guard.h"

namespace autotrainer {
namespace {

/// A parameter that has a gradient, with what its optimizer keeps for it.
struct TrackedParameter {
  at::Tensor parameter;
  std::vector<at::Tensor> state;
  std::int64_t* steps;
};

kernels::RuleOptions rule_options_of(const torch::optim::OptimizerOptions& options) {
  if (const auto* given = dynamic_cast<const torch::optim::AdagradOptions*>(&options)) {
    return {.rule = kernels::Rule::adagrad,
            .lr = given->lr(),
            .weight_decay = given->weight_decay(),
            .eps = given->eps(),
            .lr_decay = given->lr_decay()};
  }
  const auto& given = dynamic_cast<const torch::optim::RMSpropOptions&>(options);
  return {.rule = kernels::Rule::rmsprop,
          .lr = given.lr(),
          .weight_decay = given.weight_decay(),
          .eps = given.eps(),
          .alpha = given.alpha(),
          .momentum = given.momentum()};
}

TrackedParameter tracked(const at::Tensor& parameter, torch::optim::OptimizerParamState& state,
                         const torch::optim::OptimizerOptions& options) {
  if (auto* own = dynamic_cast<torch::optim::AdagradParamState*>(&state)) {
    return {.parameter = parameter, .state = {own->sum()}, .steps = &own->step()};
  }
  auto& own = dynamic_cast<torch::optim::RMSpropParamState&>(state);
  const auto& given = dynamic_cast<const torch::optim::RMSpropOptions&>(options);
  TrackedParameter found{.parameter = parameter, .state = {own.square_avg()}, .steps = &own.step()};
  if (given.momentum() > 0) {
    found.state.push_back(own.momentum_buffer());
  }
  if (given.centered()) {
    found.state.push_back(own.grad_avg());
  }
  return found;
}

void update_group(const torch::optim::OptimizerOptions& options,
                  const std::vector<TrackedParameter>& group) {
  OnePassGroup arrays;
  for (const auto& [parameter, state, steps] : group) {
    mark_changed(parameter);
    arrays.add(parameter, parameter.grad(), state, static_cast<double>(++*steps));
  }
  arrays.update(rule_options_of(options));
}

}  // namespace

bool has_one_pass_update(const torch::optim::Optimizer& optimizer) {
  const auto& type = typeid(optimizer);  // A subclass may have another update.
  return type == typeid(torch::optim::RMSprop) || type == typeid(torch::optim::Adagrad);
}

void offer_one_pass_update(const torch::optim::Optimizer& optimizer, Traits& traits) {
  const auto is_on_cpu = [](const torch::optim::OptimizerParamGroup& group) {
    return std::ranges::all_of(group.params(), &at::Tensor::is_cpu);
  };
  if (has_one_pass_update(optimizer) && !traits.gpu &&
      std::ranges::all_of(optimizer.param_groups(), is_on_cpu)) {
    traits.obstacles["one_pass_optimizer"] = "";
  }
}

std::optional<Declined> try_one_pass_update(torch::optim::Optimizer& optimizer) {
  UpdateGuard guard(/*is_for_our_kernel=*/true);
  std::vector<std::vector<TrackedParameter>> groups;
  for (const auto& group : optimizer.param_groups()) {
    auto& found = groups.emplace_back();
    for (const auto& parameter : group.params()) {
      const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (!parameter.grad().defined()) {
        continue;
      }
      if (state == optimizer.state().end()) {
        return Declined{};
      }
      found.push_back(tracked(parameter, *state->second, group.options()));
      guard.add(parameter, parameter.grad(), found.back().state);
    }
  }
  if (const auto reason = guard.obstacle(); !reason.empty()) {
    return Declined{reason};
  }
  for (std::size_t i = 0; i < groups.size(); ++i) {
    update_group(optimizer.param_groups()[i].options(), groups[i]);
  }
  return std::nullopt;
}

}  // namespace autotrainer
