#pragma once

// `autotune` and `quick_optimize`, which return a training step with the fastest settings.

#include <memory>

#include "autotrainer/search/store.h"
#include "autotrainer/train/step.h"

#pragma GCC visibility push(default)
namespace autotrainer {

class GraphedStep;

/// A model and an optimizer with the chosen settings applied, and their training step.
class Tuned {
 public:
  /// Applies `report.config`, including its process-wide settings.
  Tuned(const Model& model, Loss loss, const Optimizer& optimizer, Report report);

  /// Runs one whole training step, and returns the detached loss.
  at::Tensor step(const Batch& batch) const;
  at::Tensor step(const at::Tensor& inputs, const at::Tensor& targets) const {
    return step({.data = inputs, .target = targets});
  }

  const Model& model() const { return model_; }
  const Optimizer& optimizer() const { return optimizer_; }
  GradScaler& scaler() const { return optimizer_.scaler(); }
  AutocastGuard autocast() const {
    return AutocastGuard(config().precision, model_.device().type());
  }
  const Settings& config() const { return report_.config; }
  double speedup() const { return report_.speedup(); }
  const Report& report() const { return report_; }

 private:
  friend class StepSubject;

  Report report_;
  Model model_;
  Loss loss_;
  Optimizer optimizer_;
  std::shared_ptr<GraphedStep> graphed_;
};

struct AutotuneOptions {
  Loss loss = {};  ///< The loss function; by default, `default_loss`.
  Budget budget = "balanced";
  Cache cache = Cache::use;
  bool amp = true;  ///< Whether lower precision may be tried.
  bool allow_cudagraphs = true;
  bool verbose = true;
};

/// Moves the model to the GPU if there is one, and measures which settings make its step on
/// `example` fastest. Measuring leaves no trace. Ctrl-C keeps the best so far.
Tuned autotune(const Model& model, const Batch& example, const Optimizer& optimizer,
               const AutotuneOptions& options = {});

/// Returns the same kind of result as `autotune`, from fixed rules and with no measuring.
Tuned quick_optimize(const Model& model, const Optimizer& optimizer, const Loss& loss = {});

/// Returns the report of this process's last search, which is empty before the first.
Report last_report();

}  // namespace autotrainer
#pragma GCC visibility pop
