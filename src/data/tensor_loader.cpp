#include "autotrainer/data/tensor_loader.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <utility>

#include "autotrainer/base/errors.h"

namespace autotrainer {
namespace {

Batch as_batch(std::vector<at::Tensor> columns) {
  columns.resize(2);
  return {.data = std::move(columns[0]), .target = std::move(columns[1])};
}

}  // namespace

TensorLoader::TensorLoader(const at::Tensor& inputs, const at::Tensor& targets,
                           const LoaderOptions& options)
    : columns_({inputs}), options_(options) {
  require(options.batch_size >= 1,
          c10::str("batch_size is ", options.batch_size, ". Give 1 or more."));
  require(options.shard.rank >= 0 && options.shard.rank < options.shard.world,
          "The shard's rank is outside its world. Leave the shard to prepare.");
  if (targets.defined()) {
    columns_.push_back(targets);
  }
  const Gather checks_the_shapes(columns_);
  if (options.device.is_cuda() && !options.device.has_index()) {
    options_.device = at::empty({0}, options.device).device();
  }
}

std::int64_t TensorLoader::size() const {
  const auto slack = options_.drop_last ? 0 : options_.batch_size - 1;
  return options_.shard.steps((samples() + slack) / options_.batch_size, options_.drop_last);
}

TensorLoader TensorLoader::with(const LoaderOptions& options) const {
  const auto [inputs, targets] = as_batch(columns_);
  return {inputs, targets, options};
}

Batch TensorLoader::rows(std::int64_t first, std::int64_t count) const {
  require(samples() > 0, "The loader has no samples. Give it at least one.");
  Indices indices(count);
  for (std::int64_t i = 0; i < count; ++i) {
    indices[i] = (first + i) % samples();
  }
  return as_batch(Upload(Gather(columns_)(indices), options_.device).finish());
}

Batch TensorLoader::example(std::int64_t count) const { return rows(0, count); }

Batch TensorLoader::batch(std::int64_t index) const {
  const auto first = index * options_.batch_size;
  require(index >= 0 && first < samples(), c10::str("The loader has no batch ", index, "."));
  return rows(first, std::min(options_.batch_size, samples() - first));
}

at::Tensor TensorLoader::next_order() const {
  if (!options_.shuffle) {
    return at::arange(samples(), at::kLong);
  }
  if (options_.shard.world == 1) {
    return at::randperm(samples(), at::kLong);
  }
  const auto seed = epoch_seed(options_.seed, (*epoch_)++);
  return at::randperm(samples(), at::make_generator<at::CPUGeneratorImpl>(seed), at::kLong);
}

TensorLoader::Epoch::Epoch(const TensorLoader& loader)
    : gather_(loader.columns_, {}, loader.options_.device.is_cuda()),
      options_(loader.options_),
      order_(loader.next_order()) {
  ++*this;
}

std::optional<Upload> TensorLoader::Epoch::start_next() {
  const auto joined = options_.batch_size * options_.shard.world;
  const auto count = std::min(joined, gather_.size() - position_);
  if (count == 0 || (options_.drop_last && count < joined)) {
    return std::nullopt;
  }
  const auto* first = order_.const_data_ptr<std::int64_t>() + position_;
  position_ += count;
  auto indices = options_.shard.positions(count);
  std::ranges::transform(indices, indices.begin(), [&](auto position) { return first[position]; });
  return Upload(gather_(std::move(indices)), options_.device);
}

TensorLoader::Epoch& TensorLoader::Epoch::operator++() {
  auto next = ahead_ ? std::exchange(ahead_, std::nullopt) : start_next();
  batch_ = next ? as_batch(next->finish()) : Batch{};
  if (options_.device.is_cuda()) {
    ahead_ = start_next();
  }
  return *this;
}

}  // namespace autotrainer
