#pragma once

#include <optional>

#include "autotrainer/data/loader.h"
#include "autotrainer/recipe/pins.h"
#include "autotrainer/train/loss.h"
#include "autotrainer/train/model.h"

namespace autotrainer {

struct BatchPinOptions {
  std::int64_t effective_batch_size = 0;
  Loss loss = {};
  std::optional<int> num_devices = {};  ///< By default, the job's ranks.
  PinOptions pin = {};
};

/// The probe is a training step beside Adam's state. It moves the model to its device, and
/// otherwise leaves no trace. Call it before `prepare`.
BatchPin tune_batch_size(const Model& model, const Loader& loader, const BatchPinOptions& options);

LRPin tune_learning_rate(const Model& model, const Loader& loader, const Loss& loss = {},
                         const PinOptions& pin = {});

/// On a CPU, `fits` held within this rank's share of the memory; on a GPU, `fits` itself.
FitsInMemory within_memory_of(c10::Device device, FitsInMemory fits);

}  // namespace autotrainer
