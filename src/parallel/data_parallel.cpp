#include "autotrainer/parallel/data_parallel.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>

#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "autotrainer/base/errors.h"

namespace autotrainer {
namespace {

/// Gradients lie in the buckets, which saves their memory and a copy. Made under this guard, they
/// do not count as views, which LibTorch's own zero_grad would refuse.
using PlainAliases = at::AutoDispatchBelowADInplaceOrView;

/// Newer releases take a further list, of sizes for single buckets.
template <typename Reducer, typename... Arguments>
std::shared_ptr<Reducer> make_reducer(Arguments... arguments) {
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
    : Parallel(std::move(module), std::move(group)), buffers_(this->module().buffers()) {
  require(options.bucket_bytes > 0, "bucket_bytes must be positive.");
  std::unordered_map<std::size_t, std::string> names;
  for (const auto& [name, parameter] : distinct_parameters()) {
    names[trained_.size()] = name;
    (parameter.requires_grad() ? trained_ : frozen_).push_back(parameter);
  }
  require(!trained_.empty(), "The model has no trainable parameter, so it needs no DDP.");
  for (const auto* tensors : {&trained_, &frozen_, &buffers_}) {
    this->group().broadcast(*tensors);
  }
  // Gradients come roughly in reverse. After the first step the reducer knows their true order.
  const auto first = std::min<std::int64_t>(options.bucket_bytes, c10d::kDefaultFirstBucketBytes);
  const std::vector<std::size_t> limits = {static_cast<std::size_t>(first),
                                           static_cast<std::size_t>(options.bucket_bytes)};
  const auto sparse = sparse_gradients(this->module(), trained_);
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(trained_, limits, sparse));
  std::ranges::reverse(buckets);
  reducer_ = make_reducer<c10d::Reducer>(
      trained_, buckets, this->group().handle(), sparse, options.bucket_bytes,
      options.find_unused_parameters, /*gradient_as_bucket_view=*/true, names, first,
      /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false);
}

at::Tensor DataParallel::forward(const Pass& pass) {
  if (!at::GradMode::is_enabled()) {
    return pass();
  }
  require_finished();
  if (!defers_reduction()) {
    reducer_->prepare_for_forward();
  }
  if (const PlainAliases aliases; reducer_->should_rebuild_buckets()) {
    reducer_->rebuild_buckets();
  }
  if (!unreduced_ && !buffers_.empty()) {
    broadcast_buffers();
  }
  auto output = pass();
  unreduced_ = defers_reduction();
  if (!unreduced_) {
    reducer_->prepare_for_backward({output});
  }
  return output;
}

void DataParallel::require_finished() const {
  require(std::ranges::none_of(frozen_, &at::Tensor::requires_grad),
          "A parameter was unfrozen after prepare, and its gradient would differ between ranks. "
          "Unfreeze it first, or prepare the plain module again.");
  try {
    reducer_->check_finalized();
  } catch (const c10::Error&) {
    throw std::runtime_error(
        "Some parameters got no gradient in the last backward pass, so the ranks could not average "
        "the others. Pass .find_unused_parameters = true to prepare, or freeze those parameters.");
  }
}

/// The reducer works only inside a backward pass, so it gets one that adds zeros.
void DataParallel::finish_reduction() {
  if (std::exchange(unreduced_, false)) {
    const at::AutoGradMode grad_mode(true);
    std::vector<at::Tensor> outputs;
    std::vector<at::Tensor> zeros;
    for (const auto& parameter : trained_) {
      if (const auto& grad = parameter.grad(); grad.defined()) {
        outputs.push_back(parameter);
        zeros.push_back(at::zeros_like(grad));
      }
    }
    if (!outputs.empty()) {
      reducer_->prepare_for_forward();
      std::vector<at::Tensor> views(outputs.size());
      std::ranges::transform(outputs, views.begin(), [](auto& p) { return p.view_as(p); });
      reducer_->prepare_for_backward(views);
      torch::autograd::backward(outputs, zeros);
    }
  }
  require_finished();
}

}  // namespace autotrainer
