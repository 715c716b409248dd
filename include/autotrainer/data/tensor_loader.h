#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>

#include "autotrainer/data/gather.h"
#include "autotrainer/device/upload.h"
#include "autotrainer/plan/shard.h"

namespace autotrainer {

/// The members are named as in torch::data::Example, so a loop reads the same with either.
struct Batch {
  at::Tensor data;
  at::Tensor target = {};  ///< Undefined for data without targets.
};

struct LoaderOptions {
  std::int64_t batch_size = 1;
  bool shuffle = false;
  bool drop_last = false;
  c10::Device device = c10::kCPU;
  Shard shard = {};        ///< `prepare` sets it. `batch_size` is that of one rank.
  std::uint64_t seed = 0;  ///< With the epoch, the shards' order. For 0, `prepare` draws one.
};

/// Batches of in-memory tensors. Shuffled, an epoch has the order that LibTorch's RandomSampler
/// would draw from the same seed. On a GPU, each batch is pinned and copied one step ahead.
class TensorLoader {
 public:
  /// One pass over the data.
  class Epoch {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    explicit Epoch(const TensorLoader& loader);

    Batch& operator*() { return batch_; }
    Batch* operator->() { return &batch_; }
    Epoch& operator++();
    bool operator==(std::default_sentinel_t /*end*/) const { return !batch_.data.defined(); }

   private:
    std::optional<Upload> start_next();

    Gather gather_;
    LoaderOptions options_;
    at::Tensor order_;
    std::int64_t position_ = 0;
    std::optional<Upload> ahead_;
    Batch batch_;
  };

  /// `targets` may be undefined. The tensors are shared, not copied.
  TensorLoader(const at::Tensor& inputs, const at::Tensor& targets, const LoaderOptions& options);

  Epoch begin() const { return Epoch(*this); }
  static std::default_sentinel_t end() { return {}; }

  /// Makes this the next epoch of a sharded loader, which otherwise counts them by itself.
  void set_epoch(std::int64_t epoch) const { *epoch_ = epoch; }

  /// The batches in an epoch.
  std::int64_t size() const;
  std::int64_t samples() const { return columns_.front().size(0); }
  const LoaderOptions& options() const { return options_; }

  /// The same data with other options.
  TensorLoader with(const LoaderOptions& options) const;
  /// The first `count` samples, on the loader's device. Draws no random numbers.
  Batch example(std::int64_t count) const;
  /// One batch of an epoch that is neither shuffled nor sharded.
  Batch batch(std::int64_t index) const;

 private:
  at::Tensor next_order() const;
  Batch rows(std::int64_t first, std::int64_t count) const;

  std::shared_ptr<std::int64_t> epoch_ = std::make_shared<std::int64_t>(0);
  std::vector<at::Tensor> columns_;
  LoaderOptions options_;
};

}  // namespace autotrainer
