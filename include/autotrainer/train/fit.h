#pragma once

// Searches for a training recipe, trains the winner, and replays such a run from its card.

#include <filesystem>
#include <optional>

#include "autotrainer/data/loader.h"
#include "autotrainer/recipe/range_test.h"
#include "autotrainer/run/card.h"
#include "autotrainer/run/halving.h"
#include "autotrainer/system/preempt.h"
#include "autotrainer/train/loss.h"
#include "autotrainer/train/metrics.h"
#include "autotrainer/train/model.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct TuneOptions {
  int trials = 20;
  int epochs_per_trial = 3;
  std::optional<Space> space = {};  ///< By default, a space that suits the model and the loss.
  Loss loss = {};                   ///< By default, inferred from the targets and the outputs.
  Metric metric = Metric::loss;
  std::uint64_t seed = 0;
  bool lr_scaling = true;
  bool sanity = true;
  bool verbose = true;
  std::filesystem::path journal = {};  ///< A file that keeps finished trials, to resume from.
};

struct FitOptions {
  TuneOptions search = {};  ///< With a checkpoint, its journal is by default `<checkpoint>.study`.
  int epochs = 20;
  std::optional<int> patience = 5;
  double min_delta = 0;
  std::optional<Loader> test = {};
  std::filesystem::path save_path = {};
  std::filesystem::path checkpoint = {};
  std::filesystem::path card = {};  ///< By default beside `save_path`, or the checkpoint.
  bool autotune = false;
  bool find_unused_parameters = false;  ///< As for `prepare`.
};

struct Fitted {
  Study study = {};
  Params params = {};
  Position position = {};  ///< Holds each epoch's loss and score, and the best epoch.
  std::optional<double> test_score = {};
};

/// Searches for a recipe. The model is left as it was, but for its device.
Study tune(const Model& model, const Loader& training, const Loader& validation,
           const TuneOptions& options = {});

/// Searches, trains the winner from the model's present weights, and leaves the best epoch's in the
/// model. After an error it has those that it began with. With a checkpoint, SIGUSR1, SIGUSR2 and
/// SIGTERM save the run and throw Preempted, and the same call then resumes it.
Fitted fit(const Model& model, const Loader& training, const Loader& validation,
           const FitOptions& options = {});

/// Trains as the `fit` that wrote the card did, without searching, and says what differs. The model
/// is left with the best epoch's weights. `loss` is needed if that `fit` was given one.
Reproduction replay(const std::filesystem::path& card, const Model& model, const Loader& training,
                    const Loader& validation, const Loss& loss = {});

/// Runs the learning-rate range test, and leaves the model as it was. An empty `loss` is inferred.
FoundRate find_lr(const Model& model, const Loader& loader, const Loss& loss = {},
                  OptimizerKind optimizer = OptimizerKind::adamw, const RangeOptions& options = {});

}  // namespace autotrainer
#pragma GCC visibility pop
