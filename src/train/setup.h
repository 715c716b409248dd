#pragma once

#include "autotrainer/plan/plan.h"
#include "autotrainer/search/store.h"
#include "autotrainer/train/step.h"

namespace autotrainer {

/// What `prepare`, `autotune` and `quick_optimize` share: placing the model, probing and planning.
class Setup {
 public:
  Setup(Model model, Optimizer optimizer, const Request& request, bool verbose);

  c10::Device device() const { return device_; }
  const Log& log() const { return log_; }

  /// Makes the plan count on a TensorLoader.
  void add_loader();
  Plan announce_plan() const;

  /// Searches on the batches of `loader`, or without one on `example` alone.
  Report search(const Loss& loss, const Batch& example, const TensorLoader* loader,
                SearchOptions options) const;

 private:
  Model model_;
  Optimizer optimizer_;
  Request request_;
  Job job_;
  Log log_;
  Machine machine_;
  c10::Device device_;
  Traits traits_;
};

}  // namespace autotrainer
