#pragma once

// A whole training step in one call, and gradient accumulation.

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>

#include "autotrainer/data/loader.h"
#include "autotrainer/train/loss.h"
#include "autotrainer/train/model.h"
#include "autotrainer/train/optimizer.h"

#pragma GCC visibility push(default)
namespace autotrainer {

class TrainingMonitor;
class Weighing;

struct StepOptions {
  GradScaler* scaler = nullptr;  ///< By default, the one of a prepared optimizer.
  bool autocast = true;          ///< Whether to use the precision that `prepare` chose.
  std::optional<double> max_grad_norm = {};
  TrainingMonitor* monitor = nullptr;  ///< A monitor that is shown the loss and the gradients.
};

/// Moves the batch to the model, runs forward and backward, steps, and drops the gradients.
/// Returns the detached loss without waiting for the device. An empty `loss` is `default_loss`.
at::Tensor train_step(const Model& model, const Loss& loss, const Batch& batch,
                      const Optimizer& optimizer, const StepOptions& options = {});

/// Takes one step on several batches, which pass through the model one at a time. Each batch and
/// each rank counts by the targets that the loss counts, so that the step is that of the joined
/// batch.
at::Tensor train_step_in_parts(const Model& model, const Loss& loss, std::span<const Batch> parts,
                               const Optimizer& optimizer, const StepOptions& options = {});

/// Runs the forward and backward pass of `train_step`. Leaves the scaled gradients, and returns the
/// detached loss.
at::Tensor compute_gradients(const Model& model, const Loss& loss, const Batch& batch,
                             GradScaler& scaler, Precision precision = Precision::fp32);

struct AccumulateOptions {
  int steps = 1;
  GradScaler* scaler = nullptr;  ///< By default, the one of a prepared optimizer.
  std::optional<double> max_grad_norm = {};
};

/// Steps the optimizer on every `steps`-th `backward`. The caller divides the loss, or gives it a
/// weight. With the optimizer that `prepare` returned, DDP averages the gradients once for each
/// step.
class Accumulator {
 public:
  Accumulator(const Optimizer& optimizer, const AccumulateOptions& options);
  Accumulator(const Accumulator&) = delete;
  Accumulator& operator=(const Accumulator&) = delete;
  ~Accumulator();

  /// Adds the gradients of `loss`, and steps the optimizer on every `steps`-th call. With a
  /// `weight`, such as the loss's number of tokens, the step is that of the weighted mean over the
  /// batches and the ranks.
  void backward(const at::Tensor& loss);
  void backward(const at::Tensor& loss, double weight);
  /// Adds the gradients of `loss` and never steps, so that the caller can inspect their sum.
  void add(const at::Tensor& loss);
  void add(const at::Tensor& loss, double weight);
  /// Steps on the gradients added since the last step, if there are any. The destructor does not,
  /// since nothing should step after an error.
  void finish();

 private:
  void add_gradients(const at::Tensor& loss);
  void step_if_due();
  void defer_reduction(bool on) const;

  Optimizer optimizer_;
  AccumulateOptions options_;
  GradScaler* scaler_;
  bool was_deferred_;
  int pending_ = 0;
  std::unique_ptr<Weighing> weighing_;  ///< Null unless the pending batches have weights.
};

/// Throws unless these are valid AccumulateOptions.
void check_accumulation(int steps, std::optional<double> max_grad_norm);

}  // namespace autotrainer
#pragma GCC visibility pop
