#pragma once

// Declares the training configuration that a YAML config file holds, and how it is read and
// resolved.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/plan/plan.h"

#pragma GCC visibility push(default)
namespace autotrainer {

enum class Transport : std::uint8_t { nccl, gloo };
enum class LossScale : std::uint8_t { dynamic, fixed };

/// The contents of a config file. The members are named as its keys; an unset one is left to the
/// program.
struct TrainConfig {
  int epochs = 10;
  std::optional<int> batch_size = {};  ///< The batch size on each device.
  int gradient_accumulation_steps = 1;
  double max_grad_norm = 0;  ///< The norm to clip gradients to; 0 for no clipping.

  Strategy strategy = Strategy::ddp;
  std::optional<Transport> backend = {};
  bool find_unused_parameters = false;

  Precision precision = Precision::fp32;  ///< The file's key for this is `mode`.
  LossScale loss_scale = LossScale::dynamic;
  double initial_scale = 65536;

  int save_every_n_epochs = 1;
  std::optional<std::string> save_path = {};
  std::optional<std::string> resume_from = {};
  bool save_optimizer_state = true;

  bool gradient_checkpointing = false;
  bool activation_offload = false;
  std::optional<bool> pin_memory = {};
  std::optional<int> num_workers = {};

  bool operator==(const TrainConfig&) const = default;
};

/// Reads a config file. Throws std::invalid_argument with the file, the line and the nearest valid
/// choice.
TrainConfig read_config(const std::filesystem::path& path);

/// Sets a key such as "precision.mode", as the file would. An error begins with `where`.
void set_key(TrainConfig& config, const std::string& key, const std::string& value,
             const std::string& where);

/// Returns the config as JSON, in the file's sections. The text can be read as a config file.
std::string to_json(const TrainConfig& config);

/// Returns the config with the default back end filled in, unless it names one.
TrainConfig with_backend(TrainConfig config, bool has_gpu);

/// The hardware, rank count and language with which a config will run.
struct RunTarget {
  std::optional<Gpu> gpu = {};
  int ranks = 1;
  bool python = true;
};

/// Returns the config with its back end chosen, and with defaults in place of the settings that can
/// have no effect in `target`. Each of those is logged, except the ones that `prepare` reports
/// itself. Throws for a value that a config file could not have.
TrainConfig resolve(TrainConfig config, const RunTarget& target, const Log& log);

}  // namespace autotrainer
#pragma GCC visibility pop
