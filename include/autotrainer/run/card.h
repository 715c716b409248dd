#pragma once

// The training card: a JSON record of a run, from which `replay` repeats it.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/plan/config.h"
#include "autotrainer/plan/technique_filter.h"
#include "autotrainer/run/checkpoints.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// The recipe, settings and results of a run, which let it be repeated without a search.
struct Card {
  static constexpr int kFormat = 1;
  /// The entry for a loss, metric or optimizer of the program's own, which a replay must be given.
  static constexpr const char* kFunction = "given by the program";

  std::string source = "fit";  ///< "fit", "train", or "config" for a run from a config.
  Params recipe = {};
  std::uint64_t seed = 0;
  int epochs = 1;
  std::optional<int> patience = {};
  double min_delta = 0;
  std::string loss = {};        ///< A name, kFunction, or empty to infer it.
  std::string metric = "loss";  ///< A name, or kFunction.
  std::string direction = "minimize";
  bool lr_scaling = true;
  bool resumable = false;  ///< If so, the run restarts its loader's workers in each epoch.
  bool autotuned = false;
  TrainConfig config = {};  ///< Of `fit`, only the strategy and find_unused_parameters count.
  std::filesystem::path workload = {};  ///< Stored relative to the card.
  Settings settings = {};
  int ranks = 1;
  std::map<std::string, std::string> environment = {};
  Identity identity = {};
  std::vector<double> losses = {};  ///< The training loss of each epoch.
  std::vector<double> scores = {};  ///< Each epoch's validation score, or else its loss.
  int best_epoch = -1;
  TechniqueFilter::Keys ruled_out = {};  ///< By AUTOTRAINER_ONLY or AUTOTRAINER_WITHOUT.

  void set_curve(const Position& position);
};

/// Returns facts about this build and machine, for a run on `gpu` or else on the CPU.
std::map<std::string, std::string> environment_of(const std::optional<Gpu>& gpu);

/// Writes the card, unless the path is empty. A failure only warns, as the model is trained by
/// then.
void write_card(const Card& card, const std::filesystem::path& path, const Log& log);

/// Reads a card. Throws std::invalid_argument unless the file is a whole card of a known format.
Card read_card(const std::filesystem::path& path);

/// Returns whether the card's speed settings were chosen on the environment's model of device.
bool has_same_device(const Card& card, const std::map<std::string, std::string>& environment);

/// How a rerun compares with its card.
struct Reproduction {
  bool exact = false;  ///< Whether every loss and score is the same, bit for bit.
  std::vector<std::string> differences = {};  ///< In environment, settings, model and data.
  std::string curve = {};                     ///< A sentence on how the curves compare.

  std::string text() const;
};

Reproduction compare(const Card& card, const Card& rerun);

}  // namespace autotrainer
#pragma GCC visibility pop
