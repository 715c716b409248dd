#pragma once

// Declares Loader, the C++ data loader, and the interfaces that its data sources implement.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>

#include "autotrainer/data/gather.h"
#include "autotrainer/device/upload.h"
#include "autotrainer/plan/data_split.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A batch of inputs and targets. The members are named as in torch::data::Example, so a loop reads
/// the same with either.
struct Batch {
  at::Tensor data;
  at::Tensor target = {};  ///< The targets; undefined for data that has none.
};

struct LoaderOptions {
  std::int64_t batch_size = 1;
  bool shuffle = false;
  bool drop_last = false;
  c10::Device device = c10::kCPU;
  /// This rank's share of the data, which `prepare` sets. `batch_size` is that of one rank.
  DataSplit shard = {};
  /// The seed that, with the epoch number, sets the order on several ranks. If it is 0, `prepare`
  /// draws one. A single process follows torch::manual_seed.
  std::uint64_t shard_seed = 0;
};

/// A queue of one epoch's batches, which returns them in the order in which they were submitted.
class BatchQueue {
 public:
  virtual ~BatchQueue() = default;

  virtual bool has_room() const = 0;
  virtual void submit(Indices indices) = 0;
  /// Returns the oldest batch: its inputs, and its targets if there are any.
  virtual std::vector<at::Tensor> take() = 0;
};

/// The data source that a loader draws its batches from.
class Samples {
 public:
  virtual ~Samples() = default;

  virtual std::int64_t size() const = 0;
  /// Returns whether a sample depends on the seed.
  virtual bool is_random() const { return false; }
  /// Returns a queue for one epoch. Batches that are bound for a GPU are pinned.
  virtual std::unique_ptr<BatchQueue> open(std::uint64_t seed, c10::Device bound_for) const = 0;
};

/// Orders batches, splits them among the ranks and uploads them. Make one as a TensorLoader or an
/// ImageLoader. A shuffled epoch has the order that LibTorch's RandomSampler would draw from the
/// same seed. On a GPU, each batch is pinned and copied one step ahead.
class Loader {
 public:
  /// An iterator over one pass through the data.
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

  /// Sets the number of the next epoch, which seeds the order when the data is split among ranks.
  /// Otherwise the loader counts epochs itself.
  void set_epoch(std::int64_t epoch) const { *epoch_ = epoch; }

  /// Returns the number of batches in an epoch.
  std::int64_t size() const;
  std::int64_t samples() const { return samples_->size(); }
  const LoaderOptions& options() const { return options_; }
  /// Returns whether epochs differ from each other, in their order or in their samples.
  bool is_random() const { return options_.shuffle || samples_->is_random(); }

  /// Returns a loader of the same data with other options.
  Loader with(const LoaderOptions& options) const { return {samples_, options}; }
  /// Returns the first `count` samples, on the loader's device. Draws no random numbers.
  Batch example(std::int64_t count) const;
  /// Returns the batches with these ascending numbers, from an epoch that is neither shuffled nor
  /// split among ranks.
  Epoch batches(const Indices& numbers) const;

 private:
  Epoch in_order(const Indices& rows, std::int64_t batch_size, std::uint64_t seed) const;
  std::uint64_t draw_seed() const;

  std::shared_ptr<std::int64_t> epoch_ = std::make_shared<std::int64_t>(0);
  std::shared_ptr<const Samples> samples_;
  LoaderOptions options_;
};

}  // namespace autotrainer
#pragma GCC visibility pop
