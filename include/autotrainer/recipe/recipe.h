#pragma once

// A recipe: the hyperparameters of a training run, and their form as a point of a search space.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "autotrainer/base/log.h"

#pragma GCC visibility push(default)
namespace autotrainer {

using Value = std::variant<std::int64_t, double, std::string>;
/// A point of a search space, by the names of Recipe's members.
using Params = std::map<std::string, Value>;

std::string to_text(const Value& value);
std::string to_text(const Params& params);
/// Returns the value as a number. Throws, naming `name`, if it is none.
double number_in(const std::string& name, const Value& value);

enum class OptimizerKind : std::uint8_t { adamw, adam, sgd };
enum class Schedule : std::uint8_t { constant, cosine, onecycle };

OptimizerKind parse_optimizer(std::string_view name);
std::string_view name_of(OptimizerKind kind);

inline constexpr double kSgdMomentum = 0.9;

/// How a model is trained. The defaults are the plain recipe.
struct Recipe {
  OptimizerKind optimizer = OptimizerKind::adamw;
  double lr = 1e-3;
  double weight_decay = 0.01;   ///< Norms and biases get none.
  std::int64_t batch_size = 0;  ///< 0 for the loader's own.
  Schedule scheduler = Schedule::constant;
  double warmup_frac = 0;
  double grad_clip = 0;  ///< 0 for none.
  int epochs = 0;        ///< 0 for the caller's.
  double label_smoothing = 0;
  double aug_strength = 0;

  /// Returns the schedule's factor for `lr` at one of `steps` steps.
  double lr_factor(std::int64_t step, std::int64_t steps) const;
};

/// Returns the recipe of AdamW with a warm-up over 5% of the steps, and then a cosine.
Recipe standard_recipe();

/// What the search needs to know of a model and its data.
struct Problem {
  std::int64_t samples = 0;     ///< 0 if that is unknown.
  std::int64_t batch_size = 0;  ///< The loader's; 0 if it has none.
  bool resizable = true;        ///< Whether the loader can be given another batch size.
  bool classifies = false;      ///< Whether the loss is a built-in one that can smooth labels.
  bool images = false;          ///< Whether a convolutional model gets batches of images.
  bool scales_lr = true;
};

/// Returns the message for a run that must drop the last batch of each epoch, or an empty string.
/// Batch norm cannot train on the one sample that this batch may leave a rank.
std::string lone_samples(std::int64_t samples, std::int64_t batch_size, int ranks);

/// Returns whether a model with batch norm must drop each epoch's last batch, and logs why.
bool must_drop_last(std::int64_t samples, std::int64_t batch_size, int ranks, const Log& log);

/// The speed-ups that autotrainer's own training loop takes without measuring.
struct Shortcuts {
  bool native_loader = false;
  bool fused_optimizer = false;
  bool fresh_workers = false;  ///< Whether persistent workers are restarted for each epoch.
};

void announce(const Shortcuts& shortcuts, const Log& log);

/// Returns the factor of `lr_scaling` for a searched rate: the batch over 32, or for Adam its root.
double lr_scale(const Problem& problem, OptimizerKind optimizer, std::int64_t batch_size);

/// Returns the plain recipe with `params` in place, and its rate scaled for the batch of all ranks.
/// Throws for an unknown name, or a value that is out of range.
Recipe recipe_from(const Params& params, const Problem& problem, int ranks = 1);

}  // namespace autotrainer
#pragma GCC visibility pop
