// Takes the steps of a C++ model for the epoch loop, and saves and loads its state.

#include "train/module_learner.h"

#include <ATen/ATen.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <fstream>
#include <unordered_set>

#include "autotrainer/data/augment.h"
#include "autotrainer/train/ranks.h"
#include "base/errors.h"
#include "parallel/parallel.h"
#include "train/modes.h"

namespace autotrainer {
namespace {

NamedTensors named_state(const Model& model) {
  auto tensors = model.named_parameters();
  std::ranges::copy(model.ptr()->named_buffers().pairs(), std::back_inserter(tensors));
  return tensors;
}

/// Returns the optimizer's parameters that are not the model's, such as those of a loss.
std::vector<at::Tensor> outside_of(const Model& model, const Optimizer& optimizer) {
  std::unordered_set<const void*> inside;
  for (const auto& parameter : model.parameters()) {
    inside.insert(parameter.unsafeGetTensorImpl());
  }
  auto outside = optimizer.parameters();
  std::erase_if(outside, [&](auto& each) { return inside.contains(each.unsafeGetTensorImpl()); });
  return outside;
}

}  // namespace

TensorsByName weights_of(const Model& model, const std::string& prefix) {
  TensorsByName copies;
  for (const auto& [name, tensor] : named_state(model)) {
    copies[prefix + name] = tensor.detach().to(at::kCPU, false, /*copy=*/true);
  }
  return copies;
}

void load_weights(const Model& model, const TensorsByName& tensors, const std::string& prefix) {
  for (const auto& [name, tensor] : named_state(model)) {
    tensor.detach().copy_(tensors.at(prefix + name));
    tensor.mutable_grad().reset();
  }
}

Checkpoints::Write writer_of(TensorsByName tensors) {
  return [tensors = std::move(tensors)](const std::filesystem::path& path) {
    c10::Dict<std::string, at::Tensor> dictionary;
    for (const auto& [name, tensor] : tensors) {
      dictionary.insert(name, tensor.detach().cpu().contiguous());
    }
    const auto bytes = torch::jit::pickle_save(dictionary);
    std::ofstream file(path, std::ios::binary);
    file.write(bytes.data(), std::ssize(bytes));
    file.close();
    if (!file) {
      throw std::filesystem::filesystem_error("cannot write", path,
                                              {errno, std::generic_category()});
    }
  };
}

TensorsByName read_tensors(const Saved& saved) {
  std::vector<char> bytes(saved.payload_bytes);
  std::ifstream(saved.file, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  TensorsByName tensors;
  const auto dictionary = torch::jit::pickle_load(bytes).toGenericDict();
  for (const auto& entry : dictionary) {
    tensors[entry.key().toStringRef()] = entry.value().toTensor();
  }
  return tensors;
}

ModuleLearner::ModuleLearner(Prepared prepared, LearnerOptions learning)
    : parts_(std::move(prepared)),
      learning_(std::move(learning)),
      joining_{.accumulates = learning_.batches_per_step > 1,
               .outside = outside_of(parts_.model, parts_.optimizer)} {
  if (const auto& parallel = parts_.model.parallel(); parallel && !joining_.outside.empty()) {
    require(!parallel->is_sharded() || learning_.recipe.grad_clip == 0,
            "Sharded gradients cannot be clipped with those of parameters outside the model. "
            "Register these in the model, or use the strategy ddp.");
    parallel->group().broadcast(joining_.outside);
  }
  parts_.optimizer.zero_grad();  // The first step must not add to gradients of the program's.
}

NamedTensors ModuleLearner::trained_parameters() const {
  auto parameters = parts_.model.named_parameters();
  for (std::size_t i = 0; i < joining_.outside.size(); ++i) {
    parameters.emplace_back(c10::str("#", i), joining_.outside[i]);
  }
  return parameters;
}

/// Returns whether this rank's last batch of an epoch only repeats a sample of another rank's.
bool ModuleLearner::ends_in_a_repeat() const {
  const auto& options = parts_.loader.options();
  const auto left = parts_.loader.samples() % (options.batch_size * options.shard.world);
  return !options.drop_last && left > 0 && options.shard.repeats(left);
}

void ModuleLearner::begin_epoch(int epoch, std::int64_t skip) {
  start_training(parts_.model);
  epoch_seed_ = epoch_seed(learning_.seed, epoch);
  at::manual_seed(epoch_seed_);
  parts_.loader.set_epoch(epoch);
  batches_.reset();
  batches_ = parts_.loader.begin();
  for (step_ = 0; step_ < skip; ++step_) {
    next_batches();
  }
}

std::vector<Batch> ModuleLearner::next_batches() {
  std::vector<Batch> batches;
  while (batches_ && *batches_ != Loader::end() &&
         std::ssize(batches) < learning_.batches_per_step) {
    batches.push_back(**batches_);
    ++*batches_;
  }
  return batches;
}

bool ModuleLearner::step(double lr_factor) {
  const auto& recipe = learning_.recipe;
  const auto& split = parts_.loader.options().shard;
  at::manual_seed(epoch_seed(epoch_seed_, (step_++ * split.world) + split.rank));
  auto batches = next_batches();
  if (batches.empty()) {
    return false;
  }
  if (learning_.sets_rate) {
    for (auto& group : parts_.optimizer.param_groups()) {
      group.options().set_lr(recipe.lr * lr_factor);
    }
  }
  for (auto& batch : batches) {
    batch.data = augment_batch(batch.data, recipe.aug_strength);
  }
  const auto clip = recipe.grad_clip > 0 ? std::optional(recipe.grad_clip) : std::nullopt;
  joining_.ends_in_a_repeat = batches_ && *batches_ == Loader::end() && ends_in_a_repeat();
  losses_.push_back(joined_step(
      parts_.model, learning_.loss, batches, parts_.optimizer,
      {.autocast = learning_.autocast, .max_grad_norm = clip, .monitor = learning_.monitor},
      joining_));
  return true;
}

std::optional<double> ModuleLearner::validate() {
  return learning_.score ? std::optional(learning_.score(parts_.model)) : std::nullopt;
}

void ModuleLearner::keep_best() {
  if (learning_.keeps_best) {
    const GatheredState whole(parts_.model);
    best_ = weights_of(parts_.model, "best/");
  }
}

std::vector<double> ModuleLearner::take_losses() {
  if (learning_.monitor != nullptr) {
    learning_.monitor->settle();  // On a GPU, the steps that show a divergence are unread.
  }
  if (losses_.empty()) {
    return {};
  }
  const auto all = at::stack(std::exchange(losses_, {})).to(at::kCPU, at::kDouble);
  return {all.const_data_ptr<double>(), all.const_data_ptr<double>() + all.numel()};
}

bool ModuleLearner::has_finite_weights() {
  return std::ranges::all_of(parts_.model.parameters(), [](const at::Tensor& parameter) {
    return parameter.detach().isfinite().all().item<bool>();
  });
}

Checkpoints::Write ModuleLearner::collect(const std::filesystem::path& /*shards*/) {
  const GatheredState whole(parts_.model, parts_.optimizer);
  auto tensors = weights_of(parts_.model, "model/");
  tensors.insert(best_.begin(), best_.end());
  for (std::size_t i = 0; i < joining_.outside.size(); ++i) {
    tensors[c10::str("loss/#", i)] =
        joining_.outside[i].detach().to(at::kCPU, false, /*copy=*/true);
  }
  if (learning_.saves_optimizer) {
    save_state(parts_.optimizer, trained_parameters(), tensors);
  }
  if (parts_.optimizer.scaler().is_enabled()) {
    tensors["scaler"] = parts_.optimizer.scaler().state();
  }
  return writer_of(std::move(tensors));
}

bool ModuleLearner::resume(const Saved& saved) {
  const auto tensors = read_tensors(saved);
  const GatheredState whole(parts_.model, parts_.optimizer);
  load_weights(parts_.model, tensors, "model/");
  for (std::size_t i = 0; i < joining_.outside.size(); ++i) {
    if (const auto found = tensors.find(c10::str("loss/#", i)); found != tensors.end()) {
      joining_.outside[i].detach().copy_(found->second);
    }
  }
  load_state(parts_.optimizer, trained_parameters(), tensors);
  std::ranges::copy_if(tensors, std::inserter(best_, best_.end()),
                       [](auto& entry) { return entry.first.starts_with("best/"); });
  if (tensors.contains("scaler") && parts_.optimizer.scaler().is_enabled()) {
    parts_.optimizer.scaler().load_state(tensors.at("scaler"), parts_.model.device());
  }
  return std::ranges::any_of(tensors,
                             [](auto& entry) { return entry.first.starts_with("optimizer/"); });
}

}  // namespace autotrainer
