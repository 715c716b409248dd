#pragma once

#include <memory>
#include <optional>

#include "autotrainer/search/experiment.h"
#include "autotrainer/train/autotune.h"
#include "train/undo.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A LibTorch program's step, offered for measuring.
class StepSubject final : public Subject {
 public:
  /// Steps take the batches of `loader`; without one, `example` each time.
  StepSubject(const Model& model, Optimizer optimizer, Loss loss, const Batch& example,
              const Loader* loader);

  void apply(const Settings& settings, double seconds) override;
  Fingerprint probe(const Probe& probe) override;
  double advance(int steps) override;
  void undo() override;

 private:
  Batch next_batch();
  at::Tensor replay_example();

  Model model_;
  Optimizer optimizer_;
  Loss loss_;
  Batch example_;
  const Loader* loader_;
  std::unique_ptr<Undo> saved_;  ///< The first trial makes it, so that a cached search is free.
  std::unique_ptr<Tuned> tuned_;
  std::optional<Loader::Epoch> epoch_;
  double deadline_ = 0;
};

}  // namespace autotrainer
#pragma GCC visibility pop
