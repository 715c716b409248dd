#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "launch/launcher.h"

namespace autotrainer {

/// Texts that are empty are left to the cluster's defaults.
struct BatchJob {
  Command command = {};  ///< What each task runs.
  std::string name = {};
  int nodes = 1;
  std::string time = {};  ///< As `parse_duration` reads it.
  int gpus_per_node = 1;
  std::optional<int> tasks_per_node = {};  ///< Only without GPUs; with them there is a task each.
  std::optional<int> cpus_per_task = {};
  std::string memory = {};
  std::string partition = {};
  std::string account = {};
  std::string output = {};
};

/// Seconds, from "4h", "1h30m", "1.5d", or SLURM's own "30", "4:00:00" and "2-12".
std::int64_t parse_duration(std::string_view text);

/// `word` as bash must see it to take it for one word of plain text.
std::string shell_quote(std::string_view word);

/// A script for sbatch. A pure function of its argument.
std::string batch_script(const BatchJob& job);

/// Writes it as `<name>.sbatch` in `folder`, or under a numbered name if another script is there.
std::filesystem::path write_batch_script(const BatchJob& job, const std::filesystem::path& folder);

}  // namespace autotrainer
