// Implements distributed data-parallel training (DDP) for LibTorch modules on c10d's reducer.

#include "parallel/data_parallel.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>

#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "base/errors.h"

namespace autotrainer {
namespace {

/// A guard under which aliases do not count as views, which LibTorch's own zero_grad would refuse.
/// Gradients alias the reducer's buckets, which saves their memory and a copy.
using PlainAliases = at::AutoDispatchBelowADInplaceOrView;

/// Constructs the reducer. Newer torch releases take a further list, of sizes for single buckets.
template <typename Reducer, typename... Arguments>
std::shared_ptr<Reducer> construct(const Arguments&... arguments) {
  const PlainAliases aliases;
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
  for (const auto& [name, parameter] : distinct_parameters()) {
    entries_.push_back({.name = name, .parameter = parameter});
  }
  this->group().broadcast(this->module().parameters());
  Parallel::broadcast_buffers();
  make_reducer();
}

void DataParallel::make_reducer() {
  std::unordered_map<std::size_t, std::string> names;
  trained_.clear();
  for (auto& [name, parameter, kind] : entries_) {
    kind = parameter.options().requires_grad(parameter.requires_grad());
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
  reducer_.reset();
  reducer_ = construct<c10d::Reducer>(
      trained_, buckets, group().handle(), sparse, options_.bucket_bytes,
      options_.find_unused_parameters, /*gradient_as_bucket_view=*/true, names, first,
      /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false);
  watch_.emplace(trained_, [this] { after_backward(); });
}

/// Rebuilds the reducer if parameters were frozen or unfrozen, and throws if one changed its type
/// or device. A reducer serves only the parameters as they were when it was made.
void DataParallel::follow_changes() {
  bool changed = false;
  for (const auto& [name, parameter, kind] : entries_) {
    if (parameter.dtype() != kind.dtype() || parameter.device() != kind.device()) {
      throw std::runtime_error(
          c10::str(name,
                   " has changed its type or device since prepare, so its gradient would not be "
                   "averaged. Convert the model first, and load with torch::load(net, path, "
                   "model.device())."));
    }
    changed |= parameter.requires_grad() != kind.requires_grad();
  }
  // A model that is wholly frozen for a while, as a GAN's critic is, needs no reducer.
  if (changed && std::ranges::any_of(entries_, &at::Tensor::requires_grad, &Entry::parameter)) {
    make_reducer();
  }
}

at::Tensor DataParallel::forward(const Pass& pass) {
  receive_buffers();
  if (!at::GradMode::is_enabled()) {
    return pass();
  }
  require_finished();
  follow_changes();
  armed_ = !defers_reduction() && trained_.front().requires_grad();
  if (!armed_) {
    return pass();
  }
  reducer_->prepare_for_forward();
  if (const PlainAliases aliases; reducer_->should_rebuild_buckets()) {
    reducer_->rebuild_buckets();
  }
  auto output = pass();
  send_buffers();
  reducer_->prepare_for_backward({output});
  return output;
}

void DataParallel::after_backward() {
  unreduced_ = !std::exchange(armed_, false);
  if (unreduced_ && !defers_reduction() && module().is_training()) {
    unreduced_ = false;
    average_gradients(trained_, group().size(), [this](auto& sum) { group().all_reduce(sum); });
  }
}

void DataParallel::require_finished() const {
  try {
    reducer_->check_finalized();
  } catch (const c10::Error&) {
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
    average_gradients(trained_, group().size(), [this](auto& sum) { group().all_reduce(sum); });
    return;
  }
  armed_ = true;
  reducer_->prepare_for_forward();
  reducer_->prepare_for_backward(views);
  torch::autograd::backward(used, zeros);
}

void DataParallel::send_buffers() {
  if (const auto buffers = module().buffers(); !buffers.empty()) {
    const BufferMessage message(buffers);
    std::vector bytes = {message.bytes()};
    receive_ = [message, work = group().handle()->broadcast(bytes), own = group().rank() == 0] {
      work->wait();
      if (!own) {
        message.deliver();
      }
    };
  }
}

void DataParallel::receive_buffers() {
  if (const auto receive = std::exchange(receive_, {})) {
    receive();
  }
}

void DataParallel::broadcast_buffers() {
  receive_buffers();
  Parallel::broadcast_buffers();
}

}  // namespace autotrainer
