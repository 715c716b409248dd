// Resolves a training config for the hardware and language that run it, resetting the settings that
// can have no effect there, each with a warning.

#include "autotrainer/plan/config.h"
#include "base/errors.h"
#include "base/format.h"
#include "plan/config_json.h"

namespace autotrainer {
namespace {

class Resolver {
 public:
  Resolver(TrainConfig config, const RunTarget& target, const Log& log)
      : config_(std::move(config)), venue_(target), log_(log) {}

  TrainConfig run() && {
    resolve_ranks();
    resolve_precision();
    if (!config_.save_path) {
      drop(&TrainConfig::save_every_n_epochs, "save_every_n_epochs", "there is no save_path");
      drop(&TrainConfig::save_optimizer_state, "save_optimizer_state", "there is no save_path");
    }
    if (!venue_.gpu && config_.pin_memory.value_or(false)) {
      drop(&TrainConfig::pin_memory, "pin_memory", "there is no GPU to copy to");
    }
    if (!venue_.python) {
      resolve_for_cpp();
    }
    return with_backend(std::move(config_), venue_.gpu.has_value());
  }

 private:
  template <typename T>
  void drop(T TrainConfig::* member, const char* key, const char* reason) {
    if (const TrainConfig defaults; config_.*member != defaults.*member) {
      log_.warn(fmt::format("{} is ignored: {}", key, reason));
      config_.*member = defaults.*member;
    }
  }

  void resolve_ranks() {
    if (venue_.ranks == 1) {
      drop(&TrainConfig::strategy, "strategy", "there is one process");
    }
    if (config_.strategy == Strategy::deepspeed) {
      require(venue_.python, "DeepSpeed needs Python. Set the strategy to fsdp or ddp.");
      drop(&TrainConfig::find_unused_parameters, "find_unused_parameters",
           "DeepSpeed finds them by itself");
    }
    if (!venue_.gpu && config_.backend == Transport::nccl) {
      drop(&TrainConfig::backend, "backend", "NCCL needs GPUs, so Gloo is used");
    }
  }

  void resolve_precision() {
    if (config_.precision != Precision::fp16) {
      drop(&TrainConfig::loss_scale, "loss_scale", "only fp16 scales the loss");
      drop(&TrainConfig::initial_scale, "initial_scale", "only fp16 scales the loss");
    }
    if (config_.precision == Precision::bf16 && venue_.gpu &&
        half_precision_of(*venue_.gpu) != Precision::bf16) {
      log_.warn(venue_.gpu->name + " only emulates bf16, which is slow. Use fp16");
    }
  }

  void resolve_for_cpp() {
    drop(&TrainConfig::gradient_checkpointing, "gradient_checkpointing", "it needs Python");
    drop(&TrainConfig::activation_offload, "activation_offload", "it needs Python");
    drop(&TrainConfig::num_workers, "num_workers", "the C++ loaders have no worker processes");
    if (venue_.gpu && !config_.pin_memory.value_or(true)) {
      drop(&TrainConfig::pin_memory, "pin_memory", "the C++ loaders always pin for a GPU");
    }
    if (venue_.gpu && config_.backend == Transport::gloo) {
      drop(&TrainConfig::backend, "backend", "C++ uses NCCL on GPUs");
    }
  }

  TrainConfig config_;
  const RunTarget& venue_;
  const Log& log_;
};

}  // namespace

TrainConfig with_backend(TrainConfig config, bool has_gpu) {
  config.backend = config.backend.value_or(has_gpu ? Transport::nccl : Transport::gloo);
  return config;
}

TrainConfig resolve(TrainConfig config, const RunTarget& target, const Log& log) {
  // The round trip checks the ranges of a config that was made in code.
  read_config(write_config(config), "TrainConfig");
  return Resolver(std::move(config), target, log).run();
}

}  // namespace autotrainer
