// Implements distributed data-parallel training (DDP) for LibTorch modules on c10d's reducer.

#include "parallel/data_parallel.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>

#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "base/errors.h"

namespace autotrainer {
namespace {

/// Constructs the reducer. Newer torch releases take a further list, of sizes for single buckets.
template <typename Reducer, typename... Arguments>
std::shared_ptr<Reducer> construct(const Arguments&... arguments) {
  if constexpr (requires { new Reducer(arguments...); }) {
    return std::make_shared<Reducer>(arguments...);
  } else {
    return std::make_shared<Reducer>(arguments..., std::vector<std::int64_t>());
  }
}

std::vector<bool> sparse_gradients(const torch::nn::Module& module,
                                   const std::vector<at::Tensor>& parameters) {
  std::vector<bool> sparse(parameters.size());
  const auto mark = [&](const auto* table) {
    for (std::size_t i = 0; table && table->options.sparse() && i < parameters.size(); ++i) {
      sparse[i] = sparse[i] || parameters[i].is_same(table->weight);
    }
  };
  module.apply([&](const torch::nn::Module& part) {
    mark(part.as<torch::nn::Embedding>());
    mark(part.as<torch::nn::EmbeddingBag>());
  });
  return sparse;
}

}  // namespace

DataParallel::DataParallel(std::shared_ptr<torch::nn::Module> module, Group group,
                           const DataParallelOptions& options)
    : Parallel(std::move(module), std::move(group)), options_(options) {
  require(options.bucket_bytes > 0, "bucket_bytes must be positive.");
  this->group().broadcast(this->module().parameters());
  replica_ = std::make_unique<Replica>(
      link_of(this->group()), [this](const at::Tensor& bytes) { this->group().broadcast({bytes}); },
      distinct_parameters());
  make_reducer();
}

void DataParallel::make_reducer() {
  std::unordered_map<std::size_t, std::string> names;
  trained_.clear();
  for (const auto& [name, parameter] : distinct_parameters()) {
    if (parameter.requires_grad()) {
      names[trained_.size()] = name;
      trained_.push_back(parameter);
    }
  }
  require(!trained_.empty(), "The model has no trainable parameter. Unfreeze at least one.");
  // Gradients arrive roughly in reverse order. After one step the reducer knows the true order.
  const auto first = std::min<std::int64_t>(options_.bucket_bytes, c10d::kDefaultFirstBucketBytes);
  const std::vector<std::size_t> limits = {static_cast<std::size_t>(first),
                                           static_cast<std::size_t>(options_.bucket_bytes)};
  const auto sparse = sparse_gradients(module(), trained_);
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(trained_, limits, sparse));
  std::ranges::reverse(buckets);
  // These hold the old accumulators, which would keep the shapes that the parameters had.
  reducer_.reset();
  watch_.reset();
  reducer_ = construct<c10d::Reducer>(
      trained_, buckets, group().handle(), sparse, options_.bucket_bytes,
      options_.find_unused_parameters, /*gradient_as_bucket_view=*/false, names, first,
      /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false);
  watch_ = std::make_unique<BackwardWatch>(
      module().parameters(), [this](bool accumulates) { after_backward(accumulates); });
  armed_ = false;
  agree_on_buffers();
  replica_->share_buffers(buffers_, /*all=*/true);
}

/// Rebuilds the reducer if parameters were cast, moved, added, replaced, frozen or unfrozen, since
/// it serves them only as they were when it was made. Returns whether any parameter trains.
bool DataParallel::follow_changes() {
  const auto parameters = module().parameters();
  if (watch_->is_current() && watch_->watches(parameters)) {
    return true;
  }
  // A model that is wholly frozen for a while, as a GAN's critic is, needs no reducer.
  if (std::ranges::none_of(parameters, &at::Tensor::requires_grad)) {
    return false;
  }
  replica_->check().await_change();
  require_same_module();
  replica_->follow(distinct_parameters());
  group().broadcast(watch_->unknown_among(parameters));
  make_reducer();
  return true;
}

void DataParallel::agree_on_buffers() {
  std::vector<at::Tensor> unread;
  module().apply([&](const torch::nn::Module& part) {
    const auto own = part.named_buffers(/*recurse=*/false);
    if (part.is_training() && own.contains("running_mean") &&
        part.name().starts_with("torch::nn")) {
      std::ranges::copy(own.values(), std::back_inserter(unread));
    }
  });
  buffers_ = module().named_buffers().pairs();
  replica_->agree_on_buffers(buffers_, unread);
}

at::Tensor DataParallel::forward(const Pass& pass) {
  if (!at::GradMode::is_enabled()) {
    return pass();
  }
  require_finished();
  if (!follow_changes()) {
    return pass();
  }
  armed_ = !defers_reduction();
  if (std::exchange(starts_step_, armed_)) {
    replica_->share_buffers(buffers_, /*all=*/false);
  }
  if (!armed_) {
    return pass();
  }
  reducer_->prepare_for_forward();
  reducer_->rebuild_buckets();
  auto output = pass();
  reducer_->prepare_for_backward({output});
  return output;
}

void DataParallel::after_backward(bool accumulates) {
  if (accumulates && armed_) {
    if (is_finished()) {
      armed_ = unreduced_ = false;
      after_averaging();
    }
  } else if (accumulates && !defers_reduction() && module().is_training()) {
    unreduced_ = false;
    average_without_reducer();
  } else {
    unreduced_ |= accumulates;
    replica_->check().after_local_pass(defers_reduction());
  }
}

void DataParallel::average_without_reducer() {
  follow_changes();
  average_gradients(trained_, group().size(), [this](auto& sum) { group().all_reduce(sum); });
  after_averaging();
}

void DataParallel::after_averaging() {
  starts_step_ = true;
  name_shared_generators();
  if (replica_->check().is_due()) {
    agree_on_buffers();
  }
  replica_->share_buffers(buffers_, /*all=*/true);
  replica_->check().after_averaged_pass();
}

void DataParallel::after_step() { replica_->check().after_step(); }

bool DataParallel::is_finished() const {
  try {
    reducer_->check_finalized();
  } catch (const c10::Error&) {
    return false;
  }
  return true;
}

void DataParallel::require_finished() const {
  if (!is_finished()) {
    throw std::runtime_error(
        "Some parameters got no gradient in the last backward pass, so the ranks could not average "
        "the others. Pass .find_unused_parameters = true to prepare, or freeze those parameters.");
  }
}

void DataParallel::finish_reduction() {
  if (std::exchange(unreduced_, false)) {
    reduce_with_zeros();
  }
  require_finished();
}

/// Averages the gradients that have stayed on this rank. The reducer has noted which parameters
/// were used, and works only inside a backward pass, so this runs one that adds zeros.
void DataParallel::reduce_with_zeros() {
  const at::AutoGradMode grad_mode(true);
  std::vector<at::Tensor> views;
  std::vector<at::Tensor> used;
  std::vector<at::Tensor> zeros;
  for (const auto& parameter : trained_) {
    if (const auto& grad = parameter.grad(); grad.defined()) {
      views.push_back(used.emplace_back(parameter).view_as(parameter));
      zeros.push_back(at::zeros_like(grad));
    }
  }
  if (used.size() < trained_.size() && (used.empty() || !options_.find_unused_parameters)) {
    average_without_reducer();
    return;
  }
  armed_ = true;
  reducer_->prepare_for_forward();
  reducer_->prepare_for_backward(views);
  torch::autograd::backward(used, zeros);
}

}  // namespace autotrainer
