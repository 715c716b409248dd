#include "autotrainer/train/step.h"

#include "autotrainer/train/monitor.h"
#include "autotrainer/train/ranks.h"
#include "base/errors.h"
#include "parallel/parallel.h"

namespace autotrainer {
namespace {

at::Tensor moved(const at::Tensor& tensor, c10::Device device) {
  return tensor.defined() ? tensor.to(device, /*non_blocking=*/!device.is_cpu()) : tensor;
}

void apply_gradients(const Optimizer& optimizer, GradScaler& scaler,
                     std::optional<double> max_grad_norm = {}) {
  if (optimizer.parallel()) {
    optimizer.parallel()->finish_reduction();
  }
  if (max_grad_norm) {
    scaler.unscale(optimizer);
    optimizer.clip_grad_norm(*max_grad_norm);
  }
  scaler.step(optimizer);
  scaler.update();
  optimizer.zero_grad();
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

at::Tensor accumulate_gradients(const Model& model, const Loss& loss, std::span<const Batch> parts,
                                GradScaler& scaler, Precision precision) {
  double samples = 0;
  for (const auto& part : parts) {
    samples += static_cast<double>(part.data.size(0));
  }
  at::Tensor sum;
  for (const auto& part : parts) {
    std::optional<NoSync> deferred;
    if (&part != &parts.back()) {
      deferred.emplace(model);
    }
    const auto share =
        loss_of(model, loss, part, precision).mul(static_cast<double>(part.data.size(0)) / samples);
    scaler.scale(share).backward();
    sum = sum.defined() ? sum.add(share.detach()) : share.detach();
  }
  return sum;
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
  auto value = parts.size() == 1 ? compute_gradients(model, loss, parts[0], scaler, precision)
                                 : accumulate_gradients(model, loss, parts, scaler, precision);
  if (options.monitor != nullptr) {
    options.monitor->step(value, model, &scaler);
  }
  apply_gradients(model.parallel() ? optimizer.with(model.parallel()) : optimizer, scaler,
                  options.max_grad_norm);
  return value;
}

void check_accumulation(int steps, std::optional<double> max_grad_norm) {
  require(steps >= 1, c10::str("steps is ", steps, ". Give 1 or more."));
  require(max_grad_norm.value_or(1) > 0,
          c10::str("max_grad_norm is ", max_grad_norm.value_or(1),
                   ". Give a positive number, or leave it out for no clipping."));
}

Accumulator::Accumulator(const Optimizer& optimizer, const AccumulateOptions& options)
    : optimizer_(optimizer),
      options_(options),
      scaler_(options.scaler != nullptr ? options.scaler : &optimizer.scaler()) {
  check_accumulation(options.steps, options.max_grad_norm);
  defer_reduction(options_.steps > 1);
}

Accumulator::~Accumulator() { defer_reduction(false); }

void Accumulator::defer_reduction(bool on) const {
  if (const auto& parallel = optimizer_.parallel()) {
    parallel->defer_reduction(on);
  }
}

void Accumulator::backward(const at::Tensor& loss) {
  scaler_->scale(loss).backward();
  if (++pending_ == options_.steps) {
    finish();
  }
  defer_reduction(pending_ + 1 < options_.steps);
}

void Accumulator::finish() {
  if (pending_ > 0) {
    pending_ = 0;
    apply_gradients(optimizer_, *scaler_, options_.max_grad_norm);
  }
  defer_reduction(options_.steps > 1);
}

}  // namespace autotrainer
