// One training step of a C++ model, and the accumulation of gradients over several batches.

#include "autotrainer/train/step.h"

#include <cmath>
#include <utility>

#include "autotrainer/train/monitor.h"
#include "base/errors.h"
#include "parallel/parallel.h"

namespace autotrainer {
namespace {

at::Tensor moved(const at::Tensor& tensor, c10::Device device) {
  return tensor.defined() ? tensor.to(device, /*non_blocking=*/!device.is_cpu()) : tensor;
}

at::Tensor loss_of(const Model& model, const Loss& loss, const Batch& batch, Precision precision) {
  const auto device = model.device();
  at::Tensor output;
  {
    const AutocastGuard autocast(precision, device.type());
    output = model.forward(moved(batch.data, device));
  }
  // The loss is left out of autocast, which refuses some (binary_cross_entropy).
  output = precision == Precision::fp32 ? output : widened(output);
  const auto target = moved(batch.target, device);
  return loss ? loss(output, target) : default_loss(output, target);
}

/// Returns the fraction of all the parts' samples that `part` holds.
double share_of(const Batch& part, std::span<const Batch> parts) {
  std::int64_t samples = 0;
  for (const auto& each : parts) {
    samples += each.data.size(0);
  }
  return static_cast<double>(part.data.size(0)) / static_cast<double>(samples);
}

}  // namespace

at::Tensor compute_gradients(const Model& model, const Loss& loss, const Batch& batch,
                             GradScaler& scaler, Precision precision) {
  const auto value = loss_of(model, loss, batch, precision);
  scaler.scale(value).backward();
  return value.detach();
}

at::Tensor train_step(const Model& model, const Loss& loss, const Batch& batch,
                      const Optimizer& optimizer, const StepOptions& options) {
  return train_step_in_parts(model, loss, {&batch, 1}, optimizer, options);
}

at::Tensor train_step_in_parts(const Model& model, const Loss& loss, std::span<const Batch> parts,
                               const Optimizer& optimizer, const StepOptions& options) {
  if (parts.empty()) {
    throw std::invalid_argument("A step needs a batch. Give at least one part.");
  }
  auto& scaler = options.scaler != nullptr ? *options.scaler : optimizer.scaler();
  const bool lowered = options.autocast && prepared_precision() != Precision::fp32;
  const auto precision =
      lowered && model.device().is_cuda() ? prepared_precision() : Precision::fp32;
  require(precision != Precision::fp16 || options.scaler != nullptr || scaler.is_enabled(),
          "fp16 needs a scaler. Pass the optimizer that prepare returned, or a GradScaler.");
  Accumulator accumulator(model.parallel() ? optimizer.with(model.parallel()) : optimizer,
                          {.steps = static_cast<int>(parts.size()),
                           .scaler = &scaler,
                           .max_grad_norm = options.max_grad_norm});
  at::Tensor sum;
  for (const auto& part : parts) {
    auto value = loss_of(model, loss, part, precision);
    value = parts.size() == 1 ? value : value.mul(share_of(part, parts));
    accumulator.add(value);
    sum = sum.defined() ? sum.add(value.detach()) : value.detach();
  }
  if (options.monitor != nullptr) {
    options.monitor->step(sum, model, &scaler);
  }
  accumulator.finish();
  return sum;
}

void check_accumulation(int steps, std::optional<double> max_grad_norm) {
  // Every step comes here, so a message is built only when it is needed.
  if (steps < 1) {
    throw std::invalid_argument(c10::str("steps is ", steps, ". Give 1 or more."));
  }
  if (max_grad_norm && (*max_grad_norm <= 0 || std::isnan(*max_grad_norm))) {
    throw std::invalid_argument(
        c10::str("max_grad_norm is ", *max_grad_norm,
                 ". Give a positive number, or leave it out for no clipping."));
  }
}

Accumulator::Accumulator(const Optimizer& optimizer, const AccumulateOptions& options)
    : optimizer_(optimizer),
      options_(options),
      scaler_(options.scaler != nullptr ? options.scaler : &optimizer.scaler()),
      was_deferred_(optimizer.parallel() && optimizer.parallel()->defers_reduction()) {
  check_accumulation(options.steps, options.max_grad_norm);
  defer_reduction(options_.steps > 1);
}

Accumulator::~Accumulator() { defer_reduction(false); }

/// A NoSync that is around the accumulator stays in force.
void Accumulator::defer_reduction(bool on) const {
  if (const auto& parallel = optimizer_.parallel()) {
    parallel->defer_reduction(on || was_deferred_);
  }
}

void Accumulator::add(const at::Tensor& loss) {
  scaler_->scale(loss).backward();
  ++pending_;
  defer_reduction(pending_ + 1 < options_.steps);
}

void Accumulator::backward(const at::Tensor& loss) {
  add(loss);
  if (pending_ >= options_.steps) {
    finish();
  }
}

void Accumulator::finish() {
  if (std::exchange(pending_, 0) > 0) {
    if (optimizer_.parallel()) {
      optimizer_.parallel()->finish_reduction();
    }
    if (options_.max_grad_norm) {
      scaler_->unscale(optimizer_);
      optimizer_.clip_grad_norm(*options_.max_grad_norm);
    }
    scaler_->step(optimizer_);
    scaler_->update();
    optimizer_.zero_grad();
  }
  defer_reduction(options_.steps > 1);
}

}  // namespace autotrainer
