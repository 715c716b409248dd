// Translates a config into settings for the loader, the backward pass and DeepSpeed.

#include "run/config_choices.h"

#include <algorithm>

#include "base/json.h"

namespace autotrainer {

bool changes_gradients(const TrainConfig& config) {
  return config.gradient_accumulation_steps > 1 || config.max_grad_norm > 0 ||
         config.precision != Precision::fp32 || config.strategy == Strategy::deepspeed;
}

void name_accumulated_norms(const TrainConfig& config, const Log& log) {
  if (config.gradient_accumulation_steps > 1) {
    log.warn(
        "batch norm sees one batch at a time, so an accumulated step differs from that of one "
        "large batch");
  }
}

LoaderSettings configured_loader(const TrainConfig& config, LoaderSettings chosen, bool on_gpu) {
  if (config.num_workers) {
    chosen.workers = *config.num_workers;
    chosen.prefetch = 2;
    chosen.persistent = false;  // Such workers would miss changes to the data set.
  }
  chosen.pin_memory = config.pin_memory.value_or(chosen.pin_memory);
  // The native loader has no worker processes, and always pins for a GPU.
  if (config.num_workers.value_or(0) > 0 || (on_gpu && !config.pin_memory.value_or(true))) {
    chosen.native = false;
  }
  return chosen;
}

std::string deepspeed_json(const TrainConfig& config, std::int64_t parameters) {
  constexpr std::int64_t kLargestBucket = 50'000'000;
  const auto bucket = std::min(parameters + 1, kLargestBucket);
  return dump({{"train_micro_batch_size_per_gpu", config.batch_size.value_or(1)},
               {"gradient_accumulation_steps", config.gradient_accumulation_steps},
               {"gradient_clipping", config.max_grad_norm},
               {"zero_optimization", {{"stage", 2}, {"reduce_bucket_size", bucket}}},
               {"zero_allow_untested_optimizer", true}});
}

}  // namespace autotrainer
