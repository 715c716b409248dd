#pragma once

#include <memory>

#include "autotrainer/device/autocast.h"
#include "autotrainer/train/model.h"
#include "autotrainer/train/optimizer.h"
#include "speed/process_settings.h"
#include "speed/snapshot.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// The one guard for steps that must leave no trace. When it ends, the model's tensors, gradients
/// and modes, torch's random generators and the process-wide settings are as they were. Its steps
/// begin without gradients.
class Undo {
 public:
  explicit Undo(const Model& model);
  /// Also covers an optimizer, whose steps then work on a copy of its state.
  Undo(const Model& model, const Optimizer& optimizer);
  Undo(const Undo&) = delete;
  Undo& operator=(const Undo&) = delete;
  ~Undo();

  /// Puts everything back now, for a caller that runs several trials under one guard.
  void restore() const;
  const Snapshot& tensors() const { return tensors_; }

 private:
  class OptimizerState;

  Snapshot tensors_;
  ModeGuard modes_;
  std::unique_ptr<OptimizerState> optimizer_;
  Settings backend_ = current_backend();
  Precision precision_ = prepared_precision();
};

}  // namespace autotrainer
#pragma GCC visibility pop
