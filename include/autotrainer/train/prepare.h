#pragma once

// `prepare`, which readies a model, a loader and an optimizer for the program's own training loop,
// and `find_batch_size`.

#include <cstdint>
#include <functional>
#include <optional>

#include "autotrainer/train/autotune.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct Live {};
/// The value of `autotune` that tunes the run's own steps, so that `prepare` returns at once.
inline constexpr Live live;

/// The `autotune` option: false, true or `live`. It reads as a bool.
struct Autotune {
  constexpr Autotune(bool on = false) : is_on(on) {}
  constexpr Autotune(Live /*live*/) : is_on(true), is_live(true) {}
  constexpr operator const bool&() const { return is_on; }
  constexpr operator bool&() { return is_on; }

  bool is_on;
  bool is_live = false;
};

struct PrepareOptions {
  bool optimize = true;          ///< Whether a GPU follows the rules, such as TF32 and AMP.
  std::optional<bool> amp = {};  ///< Whether `train_step` uses AMP; by default, `optimize`.
  bool auto_bs = false;          ///< Whether to grow the batch to fill a GPU's memory.
  std::int64_t max_bs = 4096;
  Loss loss = {};  ///< The loss for `autotune` and `auto_bs`; by default, `default_loss`.
  Autotune autotune = false;  ///< Whether to measure which settings make the loop fastest.
  Budget budget = "fast";
  Cache cache = Cache::use;
  bool fsdp = false;  ///< Whether several ranks shard the model instead of copying it.
  bool find_unused_parameters = false;  ///< Whether DDP allows for unused parameters.
  bool auto_launch = true;  ///< Whether a program outside a job reruns once for each GPU.
  bool verbose = true;
};

/// The replacements for `prepare`'s arguments: `auto [model, loader, optimizer] = prepare(...)`.
struct Prepared {
  Model model;
  Loader loader;
  Optimizer optimizer;
};

struct PreparedStep {
  Model model;
  Optimizer optimizer;
};

/// Moves the model to the GPU if there is one, applies fixed rules or measured settings, and says
/// what it did. The recipe is not touched. In a job of several ranks it joins the others,
/// spreads the model over them, and gives the loader this rank's share of each epoch.
Prepared prepare(const Model& model, const Loader& loader, const Optimizer& optimizer,
                 const PrepareOptions& options = {});

/// Prepares a model and an optimizer for a program with its own loader. `example` is one batch.
PreparedStep prepare(const Model& model, const Batch& example, const Optimizer& optimizer,
                     const PrepareOptions& options = {});

/// Returns the largest size, up to `max_bs`, for which `try_size` did not run out of memory. Other
/// errors pass through. The model is left as it was.
std::int64_t find_batch_size(const Model& model, const std::function<void(std::int64_t)>& try_size,
                             std::int64_t start = 2, std::int64_t max_bs = 4096);

}  // namespace autotrainer
#pragma GCC visibility pop
