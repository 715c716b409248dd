// Puts a C++ model in training mode without waking the parts that its program has frozen.

#include "train/modes.h"

#include <torch/nn/module.h>

#include <algorithm>
#include <unordered_set>

#include "base/text.h"

namespace autotrainer {

std::vector<std::shared_ptr<torch::nn::Module>> kept_in_eval(const Model& model) {
  auto kept = model.ptr()->modules(/*include_self=*/false);
  std::unordered_set<const torch::nn::Module*> frozen;
  for (const auto& module : kept) {
    const auto parameters = module->parameters();
    if (!parameters.empty() && std::ranges::none_of(parameters, &at::Tensor::requires_grad)) {
      module->apply([&](const torch::nn::Module& part) { frozen.insert(&part); });
    }
  }
  std::erase_if(kept, [&](const auto& module) {
    return module->is_training() || !(model.is_training() || frozen.contains(module.get()));
  });
  return kept;
}

bool has_batch_norm(const Model& model) {
  const auto kept = kept_in_eval(model);
  return std::ranges::any_of(model.ptr()->modules(), [&](auto& module) {
    const bool is_fixed =
        std::ranges::find(kept, module) != kept.end() && !module->buffers().empty();
    return contains(module->name(), "BatchNorm") && !is_fixed;
  });
}

void start_training(const Model& model) {
  const auto kept = kept_in_eval(model);
  model.train();
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> flags;
  for (const auto& module : model.ptr()->modules(/*include_self=*/false)) {
    flags.emplace_back(module,
                       module->is_training() && std::ranges::find(kept, module) == kept.end());
  }
  for (const auto& [module, training] : flags) {  // `train` sets the children, which come later.
    if (module->is_training() != training) {
      module->train(training);
    }
  }
}

std::string describe_kept(const std::vector<std::string>& names) {
  constexpr std::size_t kMost = 4;
  std::vector<std::string> outermost;
  for (const auto& name : names) {
    if (outermost.empty() || !name.starts_with(outermost.back() + ".")) {
      outermost.push_back(name);
    }
  }
  if (outermost.size() > kMost) {
    outermost[kMost - 1] = c10::str("and ", outermost.size() - kMost + 1, " more");
    outermost.resize(kMost);
  }
  return names.empty() ? "" : "left in evaluation mode: " + c10::Join(", ", outermost);
}

std::string describe_kept(const Model& model) {
  const auto kept = kept_in_eval(model);
  std::vector<std::string> names;
  for (const auto& named : model.ptr()->named_modules("", /*include_self=*/false)) {
    if (std::ranges::find(kept, named.value()) != kept.end()) {
      names.push_back(named.key());
    }
  }
  return describe_kept(names);
}

void switch_off_dropout(const Model& model) {
  const auto modules = model.ptr()->modules();
  std::vector<torch::nn::Module*> keep;
  for (const auto& module : modules) {
    if (module->is_training() && (module->named_buffers(false).contains("running_mean") ||
                                  module->named_parameters(false).contains("weight_hh_l0"))) {
      keep.push_back(module.get());
    }
  }
  model.eval();
  for (auto* module : keep) {
    module->train();
  }
}

}  // namespace autotrainer
