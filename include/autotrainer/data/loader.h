#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>

#include "autotrainer/data/gather.h"
#include "autotrainer/device/upload.h"
#include "autotrainer/plan/data_split.h"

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
  DataSplit shard = {};  ///< `prepare` sets it. `batch_size` is that of one rank.
  /// With the epoch, the order on several ranks; for 0, `prepare` draws one. One process follows
  /// torch::manual_seed.
  std::uint64_t shard_seed = 0;
};

/// The batches of one epoch, given back in the order in which they were asked for.
class BatchQueue {
 public:
  virtual ~BatchQueue() = default;

  virtual bool has_room() const = 0;
  virtual void submit(Indices indices) = 0;
  /// The inputs, and the targets if there are any.
  virtual std::vector<at::Tensor> take() = 0;
};

/// What a loader draws from.
class Samples {
 public:
  virtual ~Samples() = default;

  virtual std::int64_t size() const = 0;
  /// Whether a sample depends on the seed.
  virtual bool is_random() const { return false; }
  /// Batches that are bound for a GPU are pinned.
  virtual std::unique_ptr<BatchQueue> open(std::uint64_t seed, c10::Device bound_for) const = 0;
};

/// Orders, shards and uploads batches; TensorLoader and ImageLoader make one. Shuffled, an epoch
/// has the order that LibTorch's RandomSampler would draw from the same seed. On a GPU, each batch
/// is pinned and copied one step ahead.
class Loader {
 public:
  /// One pass over the data.
  class Epoch {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    Batch& operator*() { return batch_; }
    Batch* operator->() { return &batch_; }
    Epoch& operator++();
    bool operator==(std::default_sentinel_t /*end*/) const { return !batch_.data.defined(); }

   private:
    friend class Loader;

    Epoch(const Loader& loader, at::Tensor order, std::uint64_t seed);
    bool submit_next();
    std::optional<Upload> start_next();

    std::unique_ptr<BatchQueue> queue_;
    LoaderOptions options_;
    at::Tensor order_;
    std::int64_t position_ = 0;
    std::int64_t queued_ = 0;
    std::optional<Upload> ahead_;
    Batch batch_;
  };

  Loader(std::shared_ptr<const Samples> samples, const LoaderOptions& options);

  Epoch begin() const;
  static std::default_sentinel_t end() { return {}; }

  /// Makes this the next epoch of a sharded loader, which otherwise counts them by itself.
  void set_epoch(std::int64_t epoch) const { *epoch_ = epoch; }

  /// The batches in an epoch.
  std::int64_t size() const;
  std::int64_t samples() const { return samples_->size(); }
  const LoaderOptions& options() const { return options_; }
  /// Whether its epochs differ, by their order or by their samples.
  bool is_random() const { return options_.shuffle || samples_->is_random(); }

  /// The same data with other options.
  Loader with(const LoaderOptions& options) const { return {samples_, options}; }
  /// The first `count` samples, on the loader's device. Draws no random numbers.
  Batch example(std::int64_t count) const;
  /// Some batches, by rising number, of an epoch that is neither shuffled nor sharded.
  Epoch batches(const Indices& numbers) const;

 private:
  Epoch in_order(const Indices& rows, std::int64_t batch_size, std::uint64_t seed) const;
  std::uint64_t draw_seed() const;

  std::shared_ptr<std::int64_t> epoch_ = std::make_shared<std::int64_t>(0);
  std::shared_ptr<const Samples> samples_;
  LoaderOptions options_;
};

}  // namespace autotrainer
