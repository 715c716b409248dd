// Computes activations and their slopes, each in one pass.

#include "kernels/vector/activation.h"

#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/activation.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

constexpr float kRootOfHalf = std::numbers::sqrt2_v<float> / 2;
constexpr float kPeakOfDensity = std::numbers::inv_sqrtpi_v<float> * kRootOfHalf;
constexpr float kCubic = 0.044715F;

/// A factor between 0 and 1 by which an activation multiplies its input, and that factor's slope.
struct Gate {
  Vector value;
  Vector slope;
};

/// The normal distribution, by formula 7.1.26 of Abramowitz and Stegun, whose error is below 1e-7.
HWY_INLINE Gate normal_gate(Vector x) {
  const auto bell = exp_of(all(-0.5F) * x * x);
  const auto t = all(1) / hn::MulAdd(all(0.3275911F * kRootOfHalf), hn::Abs(x), all(1));
  auto series = all(1.061405429F);
  for (const float factor : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = hn::MulAdd(series, t, all(factor));
  }
  const auto tail = all(0.5F) * series * t * bell;
  return {.value = hn::IfThenElse(hn::Lt(x, zeros()), tail, all(1) - tail),
          .slope = all(kPeakOfDensity) * bell};
}

template <Activation kActivation>
HWY_INLINE Gate gate_of(Vector x) {
  if constexpr (kActivation == Activation::gelu) {
    return normal_gate(x);
  } else if constexpr (kActivation == Activation::gelu_by_tanh) {
    // Half of 1 + tanh(u) is the sigmoid of 2u.
    const auto scale = all(4 * kPeakOfDensity);
    const auto value = sigmoid_of(scale * x * hn::MulAdd(all(kCubic) * x, x, all(1)));
    return {.value = value,
            .slope = value * (all(1) - value) * scale * hn::MulAdd(all(3 * kCubic) * x, x, all(1))};
  } else {
    const auto value = sigmoid_of(x);
    return {.value = value, .slope = value * (all(1) - value)};
  }
}

template <Activation kActivation>
void apply(const float* input, Index count, float* output) {
  for_each_vector(count, [&](Index i, auto lanes) VECTOR_LAMBDA {
    const auto x = lanes.load(input + i);
    if constexpr (kActivation == Activation::tanh) {
      lanes.store(tanh_of(x), output + i);
    } else if constexpr (kActivation == Activation::sigmoid) {
      lanes.store(sigmoid_of(x), output + i);
    } else {
      lanes.store(x * gate_of<kActivation>(x).value, output + i);
    }
  });
}

template <Activation kActivation>
void apply_backward(const float* grad_output, const float* input, Index count, float* grad_input) {
  for_each_vector(count, [&](Index i, auto lanes) VECTOR_LAMBDA {
    const auto x = lanes.load(input + i);
    const auto gate = gate_of<kActivation>(x);
    lanes.store(lanes.load(grad_output + i) * hn::MulAdd(x, gate.slope, gate.value),
                grad_input + i);
  });
}

}  // namespace

void activate_any(Activation activation, const float* input, Index count, float* output) {
  using enum Activation;
  constexpr std::array kLoops = {apply<tanh>, apply<sigmoid>, apply<silu>, apply<gelu>,
                                 apply<gelu_by_tanh>};
  kLoops.at(static_cast<std::size_t>(activation))(input, count, output);
}

void activate_any_backward(Activation activation, const float* grad_output, const float* input,
                           Index count, float* grad_input) {
  using enum Activation;
  const auto loop = activation == silu   ? apply_backward<silu>
                    : activation == gelu ? apply_backward<gelu>
                                         : apply_backward<gelu_by_tanh>;
  loop(grad_output, input, count, grad_input);
}

void scale_row_of_powers(const float* exponents, Index count, float scale, float* out) {
  for_each_vector(count, [&](Index i, auto lanes) VECTOR_LAMBDA {
    lanes.store(exp_of(lanes.load(exponents + i)) * all(scale), out + i);
  });
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(activate_any);
HWY_EXPORT(scale_row_of_powers);
HWY_EXPORT(activate_any_backward);

void activate(Activation activation, const float* input, Index count, float* output) {
  in_parallel(count, 3 * count, [&](Share own) {
    const auto loop = HWY_DYNAMIC_DISPATCH(activate_any);
    loop(activation, input + own.begin, own.size(), output + own.begin);
  });
}

void activate_backward(Activation activation, const float* grad_output, const float* input,
                       Index count, float* grad_input) {
  in_parallel(count, 3 * count, [&](Share own) {
    const auto loop = HWY_DYNAMIC_DISPATCH(activate_any_backward);
    loop(activation, grad_output + own.begin, input + own.begin, own.size(),
         grad_input + own.begin);
  });
}

void scale_powers(const float* exponents, Index rows, Index columns, const float* scales,
                  float* out) {
  in_parallel(rows, 2 * rows * columns, [&](Share own) {
    const auto loop = HWY_DYNAMIC_DISPATCH(scale_row_of_powers);
    for (Index row = own.begin; row < own.end; ++row) {
      loop(exponents + (row * columns), columns, scales[row], out + (row * columns));
    }
  });
}

}  // namespace autotrainer::kernels
#endif
