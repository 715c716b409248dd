// Perturbs weights, summarizes gradients and reserves optimizer memory for trial steps.

#include "speed/probe.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>

namespace autotrainer {
namespace {

std::vector<double> fold(const at::Tensor& gradient, double scale) {
  constexpr std::int64_t kSums = 1021;  // A prime, so that no layer's rows line up with it.
  auto flat = (gradient.is_sparse() ? gradient.to_dense() : gradient).detach().reshape(-1);
  flat = flat.is_complex() ? at::view_as_real(flat).reshape(-1) : flat;
  const auto type = at::promote_types(flat.scalar_type(), at::kFloat);
  const auto whole = flat.numel() / kSums * kSums;
  auto sums = flat.narrow(0, 0, whole).view({whole / kSums, kSums}).sum({0}, false, type);
  sums.narrow(0, 0, flat.numel() - whole).add_(flat.narrow(0, whole, flat.numel() - whole));
  sums = sums.to(at::kCPU, at::kDouble) / scale;
  const auto* first = sums.const_data_ptr<double>();
  return {first, first + std::min(kSums, flat.numel())};
}

}  // namespace

void perturb(const NamedTensors& parameters, double amount) {
  const auto generator = at::detail::createCPUGenerator();
  for (const auto& [name, parameter] : parameters) {
    if (amount > 0 && parameter.requires_grad() && parameter.is_floating_point()) {
      const auto factors =
          at::empty(parameter.sizes(), at::kFloat).uniform_(1 - amount, 1 + amount, generator);
      parameter.variable_data().mul_(factors.to(parameter.device()));
    }
  }
}

std::vector<at::Tensor> room_for_optimizer(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> room;
  for (const auto& parameter : parameters) {
    if (parameter.requires_grad()) {
      room.push_back(at::zeros({2, parameter.numel()}, parameter.options()));
    }
  }
  return room;
}

std::vector<GradientSketch> sketch_gradients(const NamedTensors& parameters, double scale) {
  std::vector<GradientSketch> sketches;
  sketches.reserve(parameters.size());
  for (const auto& [name, parameter] : parameters) {
    const auto& grad = parameter.grad();
    sketches.push_back(
        {.parameter = name, .sums = grad.defined() ? fold(grad, scale) : std::vector<double>()});
  }
  return sketches;
}

std::vector<GradientSketch> sketch_values(const NamedTensors& tensors) {
  std::vector<GradientSketch> sketches;
  sketches.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    // Masks and caches hold infinities on purpose, and those count as zeros.
    const bool is_real = tensor.defined() && tensor.is_floating_point() && !tensor.is_sparse();
    const auto values = is_real ? tensor.detach().nan_to_num(std::nan(""), 0, 0) : tensor;
    sketches.push_back(
        {.parameter = name, .sums = values.defined() ? fold(values, 1) : std::vector<double>()});
  }
  return sketches;
}

}  // namespace autotrainer
