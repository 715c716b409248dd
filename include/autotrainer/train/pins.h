#pragma once

// Declares the tuning of a batch size or a learning rate whose result is saved as a pin, a file
// that later runs reuse.

#include <optional>

#include "autotrainer/data/loader.h"
#include "autotrainer/recipe/pins.h"
#include "autotrainer/train/loss.h"
#include "autotrainer/train/model.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct BatchPinOptions {
  std::int64_t effective_batch_size = 0;
  Loss loss = {};
  /// The number of devices; by default, the job's number of ranks.
  std::optional<int> num_devices = {};
  PinOptions pin = {};
};

/// Finds and pins a batch size that fits in memory, by trying a training step beside Adam's state.
/// It moves the model to its device, and otherwise leaves no trace. Call it before `prepare`.
BatchPin tune_batch_size(const Model& model, const Loader& loader, const BatchPinOptions& options);

LRPin tune_learning_rate(const Model& model, const Loader& loader, const Loss& loss = {},
                         const PinOptions& pin = {});

/// Returns `fits` limited to this rank's share of the memory on a CPU, and `fits` itself on a GPU.
FitsInMemory within_memory_of(c10::Device device, FitsInMemory fits);

}  // namespace autotrainer
#pragma GCC visibility pop
