// Applies each optimizer's rule, as torch's documentation gives it, to one vector at a time.

#include "kernels/vector/update.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/update.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE Vector number(double value) { return all(static_cast<float>(value)); }

/// A running mean, which keeps this share of its past at each step.
class Average {
 public:
  HWY_INLINE explicit Average(double kept) : kept_(number(kept)), added_(number(1 - kept)) {}

  HWY_INLINE Vector of(Vector mean, Vector x) const { return hn::MulAdd(x - mean, added_, mean); }
  HWY_INLINE Vector of_squares(Vector mean, Vector x) const {
    return hn::MulAdd(added_ * x, x, mean * kept_);
  }

 private:
  Vector kept_;
  Vector added_;
};

/// Some elements of one parameter.
struct Elements {
  const RuleOptions& options;
  const UpdatedParameter& parameter;
  Share share;

  /// Calls `rule(values, gradient, state)`, which returns the new values and changes the state.
  template <typename Step>
  HWY_INLINE void update(Step rule) const {
    const UpdatedParameter arrays = parameter;
    const bool is_decoupled = options.decoupled_weight_decay;
    const bool adds_decay = options.weight_decay != 0 && !is_decoupled;
    const auto decay = number(options.weight_decay);
    const auto shrinking = number(is_decoupled ? 1 - (options.lr * options.weight_decay) : 1);
    const auto direction = all(options.maximize ? -1 : 1);
    const Index first = share.begin;
    for_each_vector(share.size(), [&](Index offset, auto lanes) VECTOR_LAMBDA {
      const Index i = first + offset;
      const auto values = lanes.load(arrays.values + i);
      const auto gradient = direction * lanes.load(arrays.gradient + i);
      Vectors<3> state;
      unrolled<3>([&](auto j) VECTOR_LAMBDA {
        state[j] = arrays.state[j] != nullptr ? lanes.load(arrays.state[j] + i) : zeros();
      });
      const auto decayed = adds_decay ? hn::MulAdd(values, decay, gradient) : gradient;
      lanes.store(rule(values * shrinking, decayed, state), arrays.values + i);
      unrolled<3>([&](auto j) VECTOR_LAMBDA {
        if (arrays.state[j] != nullptr) {
          lanes.store(state[j], arrays.state[j] + i);
        }
      });
    });
  }

  double correction(Index beta) const {
    return 1 - std::pow(options.betas.at(beta), parameter.step);
  }
};

void rmsprop(const Elements& elements) {
  const auto& options = elements.options;
  const Average average(options.alpha);
  const auto rate = number(options.lr);
  const auto eps = number(options.eps);
  const auto momentum = number(options.momentum);
  const bool has_momentum = options.momentum > 0;
  const bool is_centred = elements.parameter.state.at(has_momentum ? 2 : 1) != nullptr;
  elements.update([&](Vector values, Vector gradient, Vectors<3>& state) VECTOR_LAMBDA {
    auto variance = state[0] = average.of_squares(state[0], gradient);
    if (is_centred) {
      const auto mean = average.of(has_momentum ? state[2] : state[1], gradient);
      state = {state[0], has_momentum ? state[1] : mean, mean};
      variance = hn::NegMulAdd(mean, mean, variance);
    }
    auto move = gradient / (hn::Sqrt(variance) + eps);
    if (has_momentum) {
      move = state[1] = hn::MulAdd(state[1], momentum, move);
    }
    return hn::NegMulAdd(rate, move, values);
  });
}

void adagrad(const Elements& elements) {
  const auto& options = elements.options;
  const auto rate = number(options.lr / (1 + ((elements.parameter.step - 1) * options.lr_decay)));
  const auto eps = number(options.eps);
  elements.update([&](Vector values, Vector gradient, Vectors<3>& state) VECTOR_LAMBDA {
    state[0] = hn::MulAdd(gradient, gradient, state[0]);
    return values - (rate * gradient / (hn::Sqrt(state[0]) + eps));
  });
}

void adadelta(const Elements& elements) {
  const Average average(elements.options.rho);
  const auto rate = number(elements.options.lr);
  const auto eps = number(elements.options.eps);
  elements.update([&](Vector values, Vector gradient, Vectors<3>& state) VECTOR_LAMBDA {
    state[0] = average.of_squares(state[0], gradient);
    const auto move = hn::Sqrt((state[1] + eps) / (state[0] + eps)) * gradient;
    state[1] = average.of_squares(state[1], move);
    return hn::NegMulAdd(rate, move, values);
  });
}

void adamax(const Elements& elements) {
  const Average average(elements.options.betas[0]);
  const auto fading = number(elements.options.betas[1]);
  const auto rate = number(elements.options.lr / elements.correction(0));
  const auto eps = number(elements.options.eps);
  elements.update([&](Vector values, Vector gradient, Vectors<3>& state) VECTOR_LAMBDA {
    const auto past = state[1] * fading;
    const auto present = hn::Abs(gradient) + eps;
    state[0] = average.of(state[0], gradient);
    state[1] = hn::IfThenElse(hn::Or(hn::Gt(past, present), hn::IsNaN(past)), past, present);
    return values - (rate * state[0] / state[1]);
  });
}

double nadam_momentum(const RuleOptions& options, double step) {
  return options.betas[0] * (1 - (0.5 * std::pow(0.96, step * options.momentum_decay)));
}

void nadam(const Elements& elements) {
  const auto& options = elements.options;
  const double momentum = nadam_momentum(options, elements.parameter.step);
  const double next = nadam_momentum(options, elements.parameter.step + 1);
  const double product = *elements.parameter.scalars[0] * static_cast<float>(momentum);
  const auto of_gradient = number(options.lr * (1 - momentum) / (1 - product));
  const auto of_mean = number(options.lr * next / (1 - (product * next)));
  const auto unbiasing = number(1 / elements.correction(1));
  const auto eps = number(options.eps);
  const Average mean(options.betas[0]);
  const Average squares(options.betas[1]);
  elements.update([&](Vector values, Vector gradient, Vectors<3>& state) VECTOR_LAMBDA {
    state = {mean.of(state[0], gradient), squares.of_squares(state[1], gradient), state[2]};
    const auto move = hn::MulAdd(of_gradient, gradient, of_mean * state[0]);
    return values - (move / (hn::Sqrt(state[1] * unbiasing) + eps));
  });
}

void radam(const Elements& elements) {
  const auto& options = elements.options;
  const double step = elements.parameter.step;
  const double longest = (2 / (1 - options.betas[1])) - 1;
  const double length =
      longest - (2 * step * std::pow(options.betas[1], step) / elements.correction(1));
  const bool adapts = length > 5;
  const double rectified = (length - 4) * (length - 2) * longest / (longest - 4) / (longest - 2);
  const double factor = adapts ? std::sqrt(rectified / length * elements.correction(1)) : 1;
  const auto rate = number(options.lr * factor / elements.correction(0));
  const auto eps = number(options.eps);
  const Average mean(options.betas[0]);
  const Average squares(options.betas[1]);
  elements.update([&](Vector values, Vector gradient, Vectors<3>& state) VECTOR_LAMBDA {
    state = {mean.of(state[0], gradient), squares.of_squares(state[1], gradient), state[2]};
    return values - (adapts ? rate * state[0] / (hn::Sqrt(state[1]) + eps) : rate * state[0]);
  });
}

void asgd(const Elements& elements) {
  const auto& scalars = elements.parameter.scalars;
  const auto rate = all(*scalars[0]);
  const auto weight = all(*scalars[1]);
  const auto shrinking = number(1 - (elements.options.lambd * *scalars[0]));
  const bool averages = *scalars[1] != 1;
  elements.update([&](Vector values, Vector gradient, Vectors<3>& state) VECTOR_LAMBDA {
    values = hn::NegMulAdd(rate, gradient, values * shrinking);
    state[0] = averages ? hn::MulAdd(values - state[0], weight, state[0]) : values;
    return values;
  });
}

HWY_INLINE Vector by_sign(Vector x, Vector if_negative, Vector otherwise, Vector if_positive) {
  return hn::IfThenElse(hn::Lt(x, zeros()), if_negative,
                        hn::IfThenElse(hn::Gt(x, zeros()), if_positive, otherwise));
}

void rprop(const Elements& elements) {
  const auto& options = elements.options;
  const auto slowing = number(options.etas[0]);
  const auto hastening = number(options.etas[1]);
  const auto least = number(options.step_sizes[0]);
  const auto most = number(options.step_sizes[1]);
  elements.update([&](Vector values, Vector gradient, Vectors<3>& state) VECTOR_LAMBDA {
    const auto agreement = gradient * state[0];
    auto size = state[1] * by_sign(agreement, slowing, all(1), hastening);
    size = hn::IfThenElse(hn::Lt(size, least), least, size);
    state[1] = hn::IfThenElse(hn::Gt(size, most), most, size);
    state[0] = hn::IfThenZeroElse(hn::Lt(agreement, zeros()), gradient);
    return hn::NegMulAdd(by_sign(state[0], all(-1), zeros(), all(1)), state[1], values);
  });
}

/// Moves on the numbers that a rule keeps for a whole parameter, once all threads have read them.
void advance_scalars(const RuleOptions& options, const UpdatedParameter& parameter) {
  if (options.rule == Rule::nadam) {
    *parameter.scalars[0] *= static_cast<float>(nadam_momentum(options, parameter.step));
  } else if (options.rule == Rule::asgd) {
    const double slowing =
        std::pow(1 + (options.lambd * options.lr * parameter.step), options.alpha);
    *parameter.scalars[0] = static_cast<float>(options.lr / slowing);
    *parameter.scalars[1] = static_cast<float>(1 / std::max(1.0, parameter.step - options.t0));
  }
}

}  // namespace

void update_all(const RuleOptions& options, std::span<const UpdatedParameter> parameters) {
  constexpr std::array kRules = {rmsprop, adagrad, adadelta, adamax, nadam, radam, asgd, rprop};
  const auto rule = kRules.at(static_cast<std::size_t>(options.rule));
  Index count = 0;
  for (const auto& parameter : parameters) {
    count += parameter.count;
  }
  in_parallel(count, 3 * count, [&](Share own) {
    Index first = 0;
    for (const auto& parameter : parameters) {
      const Share share{.begin = std::max<Index>(0, own.begin - first),
                        .end = std::min(parameter.count, own.end - first)};
      if (share.size() > 0) {
        rule({.options = options, .parameter = parameter, .share = share});
      }
      first += parameter.count;
    }
  });
  for (const auto& parameter : parameters) {
    advance_scalars(options, parameter);
  }
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(update_all);

void update_in_one_pass(const RuleOptions& options, std::span<const UpdatedParameter> parameters) {
  HWY_DYNAMIC_DISPATCH(update_all)(options, parameters);
}

}  // namespace autotrainer::kernels
#endif
