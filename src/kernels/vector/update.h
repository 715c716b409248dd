#pragma once

// The updates that Python or C++ lacks a fused kernel for, each in one pass over fp32 arrays.

#include <array>
#include <cstdint>
#include <span>

#include "kernels/vector/parallel.h"

#pragma GCC visibility push(default)
namespace autotrainer::kernels {

enum class Rule : std::uint8_t { rmsprop, adagrad, adadelta, adamax, nadam, radam, asgd, rprop };

/// The options of a parameter group, by torch's names. Each rule reads its own.
struct RuleOptions {
  Rule rule = Rule::rmsprop;
  bool maximize = false;
  bool decoupled_weight_decay = false;
  double lr = 0;
  double weight_decay = 0;
  double eps = 0;
  double alpha = 0;
  double rho = 0;
  double momentum = 0;
  double momentum_decay = 0;
  double lr_decay = 0;
  double lambd = 0;
  double t0 = 0;
  std::array<double, 2> betas = {};
  std::array<double, 2> etas = {};
  std::array<double, 2> step_sizes = {};
};

/// A parameter with its gradient and state, whose elements all lie in the same order.
struct UpdatedParameter {
  Index count = 0;
  float* values = nullptr;
  const float* gradient = nullptr;
  /// These are in the order of torch's state. RMSprop has the squares, then any momentum, and then
  /// any mean for centring.
  std::array<float*, 3> state = {};
  double step = 0;  ///< It counts this step too.
  /// NAdam's product of momenta, or ASGD's rate and weight.
  std::array<float*, 2> scalars = {};
};

/// Updates all parameters of a group, which torch's threads share by elements.
void update_in_one_pass(const RuleOptions& options, std::span<const UpdatedParameter> parameters);

}  // namespace autotrainer::kernels
#pragma GCC visibility pop
