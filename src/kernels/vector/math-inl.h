// The functions that activations are made of, for one instruction set. Highway's own lose NaN, and
// with them our activations are slower than torch's.

#if defined(AUTOTRAINER_MATH_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef AUTOTRAINER_MATH_INL
#undef AUTOTRAINER_MATH_INL
#else
#define AUTOTRAINER_MATH_INL
#endif

#include <limits>
#include <numbers>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// The exponential of a number, as `scale · (1 + rest)` with a power of two as the scale.
struct Power {
  Vector scale;
  Vector rest;
};

/// Results beyond the range of normal numbers become zero or infinity.
HWY_INLINE Power power_of(Vector x) {
  x = hn::IfThenElse(hn::Lt(x, all(-88)), all(-88), hn::IfThenElse(hn::Gt(x, all(89)), all(89), x));
  // Adding this number rounds to a whole one, and leaves the scale's exponent in the low bits.
  const auto rounder = all(0x1.8p23F + 127);
  const auto rounded = hn::MulAdd(x, all(std::numbers::log2e_v<float>), rounder);
  const auto halvings = rounded - rounder;
  // The logarithm of 2 is split, so that its first product is exact.
  const auto rough = hn::NegMulAdd(halvings, all(355.0F / 512), x);
  const auto small = hn::NegMulAdd(halvings, all(-2.12194440e-4F), rough);
  auto series = all(0.00137514079F);  // This least-squares fit is exact to 1e-8.
  for (const float factor : {0.00836891634F, 0.0416695331F, 0.166665185F, 0.499999886F}) {
    series = hn::MulAdd(series, small, all(factor));
  }
  const auto exponent = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<FloatTag>(), rounded));
  return {.scale = hn::BitCast(kFloats, exponent),
          .rest = hn::MulAdd(series * small, small, small)};
}

HWY_INLINE Vector exp_of(Vector x) {
  const auto power = power_of(x);
  return power.scale * (all(1) + power.rest);
}

HWY_INLINE Vector sigmoid_of(Vector x) { return all(1) / (all(1) + exp_of(hn::Neg(x))); }

HWY_INLINE Vector tanh_of(Vector x) {
  const auto power = power_of(all(-2) * hn::Abs(x));
  const auto below_one = hn::MulAdd(power.scale, power.rest, power.scale - all(1));
  return hn::CopySign(below_one / (below_one + all(2)), x);
}

/// Returns the largest value of an array that is not empty. It may overlook NaN.
HWY_INLINE float largest_of(const float* values, Index count) {
  auto largest = all(-kInfinity);
  for_each_vector(count, [&](Index i, auto lanes) VECTOR_LAMBDA {
    largest = hn::Max(largest, lanes.or_else(lanes.load(values + i), largest));
  });
  return max_of(largest);
}

/// Writes exp(value - shift) for each value of an array, and returns their sum.
HWY_INLINE float exponentiate(const float* values, Index count, float shift, float* powers) {
  auto sum = zeros();
  for_each_vector(count, [&](Index i, auto lanes) VECTOR_LAMBDA {
    const auto power = exp_of(lanes.load(values + i) - all(shift));
    lanes.store(power, powers + i);
    sum += lanes.or_else(power, zeros());
  });
  return sum_of(sum);
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
