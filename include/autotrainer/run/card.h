#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/plan/config.h"
#include "autotrainer/run/checkpoints.h"

namespace autotrainer {

/// What it takes to run a training again without searching, and what it should then give.
struct Card {
  static constexpr int kFormat = 1;
  /// For a loss, metric or optimizer of the program's own, which a rerun must be given again.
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
  bool resumable = false;  ///< Such a run restarts its loader's workers in each epoch.
  bool autotuned = false;
  TrainConfig config = {};  ///< Of `fit`, only the strategy and find_unused_parameters count.
  std::filesystem::path workload = {};  ///< Stored relative to the card.
  Settings settings = {};
  int ranks = 1;
  std::map<std::string, std::string> environment = {};
  Identity identity = {};
  std::vector<double> losses = {};  ///< For each epoch.
  std::vector<double> scores = {};  ///< Without validation data, the losses again.
  int best_epoch = -1;

  void set_curve(const Position& position);
};

/// This build and machine, for a run on `gpu` or else on the CPU. A front end adds its own.
std::map<std::string, std::string> environment_of(const std::optional<Gpu>& gpu);

/// Does nothing for an empty path. Warns if it fails, as the model is trained by then.
void write_card(const Card& card, const std::filesystem::path& path, const Log& log);

/// Throws std::invalid_argument for a file that is no whole card of a format that we know.
Card read_card(const std::filesystem::path& path);

/// Whether the card's speed settings were found on such a device.
bool has_same_device(const Card& card, const std::map<std::string, std::string>& environment);

/// How a rerun compares with its card.
struct Reproduction {
  bool exact = false;  ///< Whether every loss and score is the same, bit for bit.
  std::vector<std::string> differences = {};  ///< Of the environment, settings, model and data.
  std::string curve = {};                     ///< A sentence.

  std::string text() const;
};

Reproduction compare(const Card& card, const Card& rerun);

}  // namespace autotrainer
