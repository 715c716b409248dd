#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "autotrainer/data/loader.h"
#include "autotrainer/train/loss.h"
#include "autotrainer/train/model.h"
#include "autotrainer/train/optimizer.h"

namespace autotrainer {

class TrainingMonitor;

struct StepOptions {
  GradScaler* scaler = nullptr;  ///< By default, the one of a prepared optimizer.
  bool autocast = true;          ///< In the precision that `prepare` chose.
  std::optional<double> max_grad_norm = {};
  TrainingMonitor* monitor = nullptr;  ///< It is shown the loss and the gradients.
};

/// Moves the batch to the model, runs forward and backward, steps, and drops the gradients.
/// Returns the detached loss without waiting for the device. An empty `loss` is `default_loss`.
at::Tensor train_step(const Model& model, const Loss& loss, const Batch& batch,
                      const Optimizer& optimizer, const StepOptions& options = {});

/// One step on the parts together, of which only one at a time is on its way through the model.
/// Each counts by its number of samples, so that a mean loss is that of the joined batch.
at::Tensor train_step_in_parts(const Model& model, const Loss& loss, std::span<const Batch> parts,
                               const Optimizer& optimizer, const StepOptions& options = {});

/// The first half of `train_step`: leaves the scaled gradients, and returns the detached loss.
at::Tensor compute_gradients(const Model& model, const Loss& loss, const Batch& batch,
                             GradScaler& scaler, Precision precision = Precision::fp32);

struct AccumulateOptions {
  int steps = 1;
  GradScaler* scaler = nullptr;  ///< By default, the one of a prepared optimizer.
  std::optional<double> max_grad_norm = {};
};

/// Steps the optimizer on every `steps`-th `backward`. The caller divides the loss. With the
/// optimizer that `prepare` returned, DDP averages the gradients once for each step.
class Accumulator {
 public:
  Accumulator(const Optimizer& optimizer, const AccumulateOptions& options);
  Accumulator(const Accumulator&) = delete;
  Accumulator& operator=(const Accumulator&) = delete;
  ~Accumulator();

  void backward(const at::Tensor& loss);
  /// Steps on what is left over. It is no destructor's job: after an error nothing should step.
  void finish();

 private:
  void defer_reduction(bool on) const;

  Optimizer optimizer_;
  AccumulateOptions options_;
  GradScaler* scaler_;
  int pending_ = 0;
};

/// Throws unless these are valid AccumulateOptions.
void check_accumulation(int steps, std::optional<double> max_grad_norm);

}  // namespace autotrainer
