// The transforms of Winograd's minimal filtering, F(4, 3), as Lavin and Gray describe it in "Fast
// Algorithms for Convolutional Neural Networks". A filter of two taps needs only five of the
// points.

#if defined(AUTOTRAINER_WINOGRAD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef AUTOTRAINER_WINOGRAD_INL
#undef AUTOTRAINER_WINOGRAD_INL
#else
#define AUTOTRAINER_WINOGRAD_INL
#endif

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {

// The polynomials are evaluated at 0, ±kA, ±kB and infinity. These round far less than 1 and 2.
inline constexpr float kA = 0.625F;
inline constexpr float kB = 1.5F;
inline constexpr float kAA = kA * kA;
inline constexpr float kBB = kB * kB;
inline constexpr float kScaleAtZero = 1 / (kAA * kBB);
inline constexpr float kScaleAtA = 1 / (2 * kAA * (kAA - kBB));
inline constexpr float kScaleAtB = 1 / (2 * kBB * (kBB - kAA));

HWY_INLINE Vector scaled_add(float factor, Vector x, Vector y) {
  return hn::MulAdd(all(factor), x, y);
}

struct InputToPoints {
  HWY_INLINE Vectors<6> operator()(const Vectors<6>& d) const {
    const auto even_a = scaled_add(-kBB, d[2], d[4]);
    const auto odd_a = scaled_add(-kBB, d[1], d[3]);
    const auto even_b = scaled_add(-kAA, d[2], d[4]);
    const auto odd_b = scaled_add(-kAA, d[1], d[3]);
    return {scaled_add(kAA * kBB, d[0], scaled_add(-kAA - kBB, d[2], d[4])),
            scaled_add(kA, odd_a, even_a),
            scaled_add(-kA, odd_a, even_a),
            scaled_add(kB, odd_b, even_b),
            scaled_add(-kB, odd_b, even_b),
            scaled_add(kAA * kBB, d[1], scaled_add(-kAA - kBB, d[3], d[5]))};
  }
};

struct FilterToPoints {
  HWY_INLINE Vectors<6> operator()(const Vectors<3>& g) const {
    const auto even_a = all(kScaleAtA) * scaled_add(kAA, g[2], g[0]);
    const auto even_b = all(kScaleAtB) * scaled_add(kBB, g[2], g[0]);
    return {all(kScaleAtZero) * g[0],
            scaled_add(kA * kScaleAtA, g[1], even_a),
            scaled_add(-kA * kScaleAtA, g[1], even_a),
            scaled_add(kB * kScaleAtB, g[1], even_b),
            scaled_add(-kB * kScaleAtB, g[1], even_b),
            g[2]};
  }
};

struct PointsToOutput {
  HWY_INLINE Vectors<4> operator()(const Vectors<6>& m) const {
    const auto even_a = m[1] + m[2];
    const auto odd_a = m[1] - m[2];
    const auto even_b = m[3] + m[4];
    const auto odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, scaled_add(kA, odd_a, all(kB) * odd_b),
            scaled_add(kAA, even_a, all(kBB) * even_b),
            scaled_add(kA * kAA, odd_a, scaled_add(kB * kBB, odd_b, m[5]))};
  }
};

/// The transpose of PointsToOutput, for the gradient of the weights.
struct OutputToPoints {
  HWY_INLINE Vectors<6> operator()(const Vectors<4>& y) const {
    const auto even_a = scaled_add(kAA, y[2], y[0]);
    const auto odd_a = scaled_add(kAA, y[3], y[1]);
    const auto even_b = scaled_add(kBB, y[2], y[0]);
    const auto odd_b = scaled_add(kBB, y[3], y[1]);
    return {y[0],
            scaled_add(kA, odd_a, even_a),
            scaled_add(-kA, odd_a, even_a),
            scaled_add(kB, odd_b, even_b),
            scaled_add(-kB, odd_b, even_b),
            y[3]};
  }
};

/// The transpose of FilterToPoints.
struct PointsToFilter {
  HWY_INLINE Vectors<3> operator()(const Vectors<6>& u) const {
    const auto even_a = all(kScaleAtA) * (u[1] + u[2]);
    const auto even_b = all(kScaleAtB) * (u[3] + u[4]);
    return {scaled_add(kScaleAtZero, u[0], even_a + even_b),
            scaled_add(kA * kScaleAtA, u[1] - u[2], all(kB * kScaleAtB) * (u[3] - u[4])),
            scaled_add(kAA, even_a, scaled_add(kBB, even_b, u[5]))};
  }
};

/// The transpose of InputToPoints.
struct PointsToInput {
  HWY_INLINE Vectors<6> operator()(const Vectors<6>& m) const {
    const auto even_a = m[1] + m[2];
    const auto odd_a = all(kA) * (m[1] - m[2]);
    const auto even_b = m[3] + m[4];
    const auto odd_b = all(kB) * (m[3] - m[4]);
    return {all(kAA * kBB) * m[0],
            scaled_add(-kBB, odd_a, scaled_add(-kAA, odd_b, all(kAA * kBB) * m[5])),
            scaled_add(-kBB, even_a, scaled_add(-kAA, even_b, all(-kAA - kBB) * m[0])),
            scaled_add(-kAA - kBB, m[5], odd_a + odd_b),
            m[0] + even_a + even_b,
            m[5]};
  }
};

/// Applies a transform to the columns of a square of side `kIn`, and then to its rows. The
/// transform takes `kTaken` values, of which those beyond the square are zero.
template <Index kIn, Index kTaken, Index kOut, typename Transform, typename Load, typename Store>
HWY_INLINE void transform_square(Transform transform, Load load, Store store) {
  Vectors<kOut> columns[kIn];
  auto line = copies_of<kTaken>(zeros());
  for (Index column = 0; column < kIn; ++column) {
    unrolled<kIn>([&](auto row) VECTOR_LAMBDA { line[row] = load(row, column); });
    const auto result = transform(line);
    unrolled<kOut>([&](auto row) VECTOR_LAMBDA { columns[column][row] = result[row]; });
  }
  for (Index row = 0; row < kOut; ++row) {
    unrolled<kIn>([&](auto column) VECTOR_LAMBDA { line[column] = columns[column][row]; });
    const auto result = transform(line);
    unrolled<kOut>([&](auto column) VECTOR_LAMBDA { store(row, column, result[column]); });
  }
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
