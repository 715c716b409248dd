#include "autotrainer/data/tensor_loader.h"

#include <ATen/ATen.h>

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
  if (targets.defined()) {
    columns_.push_back(targets);
  }
  const Gather checks_the_shapes(columns_);
  if (options.device.is_cuda() && !options.device.has_index()) {
    options_.device = at::empty({0}, options.device).device();
  }
}

std::int64_t TensorLoader::size() const {
  return (samples() + (options_.drop_last ? 0 : options_.batch_size - 1)) / options_.batch_size;
}

TensorLoader TensorLoader::with(const LoaderOptions& options) const {
  const auto [inputs, targets] = as_batch(columns_);
  return {inputs, targets, options};
}

Batch TensorLoader::example(std::int64_t count) const {
  require(samples() > 0, "The loader has no samples. Give it at least one.");
  Indices rows(count);
  for (std::int64_t i = 0; i < count; ++i) {
    rows[i] = i % samples();
  }
  return as_batch(Upload(Gather(columns_)(rows), options_.device).finish());
}

TensorLoader::Epoch::Epoch(const TensorLoader& loader)
    : gather_(loader.columns_, {}, loader.options_.device.is_cuda()),
      options_(loader.options_),
      order_(options_.shuffle ? at::randperm(gather_.size(), at::kLong)
                              : at::arange(gather_.size(), at::kLong)) {
  ++*this;
}

std::optional<Upload> TensorLoader::Epoch::start_next() {
  const auto count = std::min(options_.batch_size, gather_.size() - position_);
  if (count == 0 || (options_.drop_last && count < options_.batch_size)) {
    return std::nullopt;
  }
  const auto* first = order_.const_data_ptr<std::int64_t>() + position_;
  position_ += count;
  return Upload(gather_({first, first + count}), options_.device);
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
