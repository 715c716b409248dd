#include "train/module_learner.h"

#include <ATen/ATen.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn/module.h>

#include <fstream>

#include "autotrainer/base/errors.h"
#include "autotrainer/data/augment.h"

namespace autotrainer {
namespace {

NamedTensors named_state(const Model& model) {
  auto tensors = model.named_parameters();
  std::ranges::copy(model.ptr()->named_buffers().pairs(), std::back_inserter(tensors));
  return tensors;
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

ModuleLearner::ModuleLearner(Prepared prepared, RecipeOptimizer owner, Lesson lesson)
    : parts_(std::move(prepared)), owner_(std::move(owner)), lesson_(std::move(lesson)) {}

void ModuleLearner::begin_epoch(int epoch, std::int64_t skip) {
  parts_.model.train();
  epoch_seed_ = epoch_seed(lesson_.seed, epoch);
  at::manual_seed(epoch_seed_);
  parts_.loader.set_epoch(epoch);
  batches_.reset();
  batches_ = parts_.loader.begin();
  for (step_ = 0; step_ < skip; ++step_) {
    ++*batches_;
  }
}

bool ModuleLearner::step(double lr_factor) {
  if (!batches_ || *batches_ == Loader::end()) {
    return false;
  }
  const auto& recipe = lesson_.recipe;
  const auto& shard = parts_.loader.options().shard;
  at::manual_seed(epoch_seed(epoch_seed_, (step_++ * shard.world) + shard.rank));
  owner_.set_lr(recipe.lr * lr_factor);
  const Batch batch{.data = augment_batch((*batches_)->data, recipe.aug_strength),
                    .target = (*batches_)->target};
  const auto clip = recipe.grad_clip > 0 ? std::optional(recipe.grad_clip) : std::nullopt;
  losses_.push_back(train_step(parts_.model, lesson_.loss, batch, parts_.optimizer,
                               {.max_grad_norm = clip, .monitor = lesson_.monitor}));
  ++*batches_;
  return true;
}

std::vector<double> ModuleLearner::take_losses() {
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
  auto tensors = weights_of(parts_.model, "model/");
  tensors.insert(best_.begin(), best_.end());
  owner_.save(tensors);
  if (parts_.optimizer.scaler().is_enabled()) {
    tensors["scaler"] = parts_.optimizer.scaler().state();
  }
  return writer_of(std::move(tensors));
}

void ModuleLearner::resume(const TensorsByName& tensors) {
  load_weights(parts_.model, tensors, "model/");
  owner_.load(tensors);
  std::ranges::copy_if(tensors, std::inserter(best_, best_.end()),
                       [](auto& entry) { return entry.first.starts_with("best/"); });
  if (tensors.contains("scaler") && parts_.optimizer.scaler().is_enabled()) {
    parts_.optimizer.scaler().load_state(tensors.at("scaler"), parts_.model.device());
  }
}

}  // namespace autotrainer
