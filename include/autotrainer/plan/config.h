#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/plan/plan.h"

namespace autotrainer {

enum class Transport : std::uint8_t { nccl, gloo };
enum class LossScale : std::uint8_t { dynamic, fixed };

/// A config file. The members are named as its keys; one that is unset is left to the program.
struct TrainConfig {
  int epochs = 10;
  std::optional<int> batch_size = {};  ///< For each device.
  int gradient_accumulation_steps = 1;
  double max_grad_norm = 0;  ///< 0 for no clipping.

  Strategy strategy = Strategy::ddp;
  std::optional<Transport> backend = {};
  bool find_unused_parameters = false;

  Precision precision = Precision::fp32;  ///< The key `mode`.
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

/// Throws std::invalid_argument with the file, the line and the nearest valid choice.
TrainConfig read_config(const std::filesystem::path& path);

/// Sets a key such as "precision.mode", as the file would. An error begins with `where`.
void set_key(TrainConfig& config, const std::string& key, const std::string& value,
             const std::string& where);

/// In the file's sections. It can be read as a config file.
std::string to_json(const TrainConfig& config);

/// With the default back end, unless it names one.
TrainConfig with_backend(TrainConfig config, bool has_gpu);

/// Where a config is to run.
struct Venue {
  std::optional<Gpu> gpu = {};
  int ranks = 1;
  bool python = true;
};

/// With its back end chosen, and its defaults in place of what cannot have an effect there. Each
/// of those is named in the log. What `prepare` would name is left to it. Throws for a value that a
/// file could not have.
TrainConfig resolve(TrainConfig config, const Venue& venue, const Log& log);

}  // namespace autotrainer
