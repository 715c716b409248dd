#pragma once

// The inner loops, compiled once for each instruction set. All give the same bits.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "image/picture.h"

namespace autotrainer::image {

/// The fractional bits of a weight. With 8 for a level, that leaves room for overshoot and sign.
inline constexpr int kWeightBits = 22;

struct Kernels {
  std::string_view name;
  /// The weighted sum of rows that lie `stride` apart. `count` is rounded up to kLanes.
  void (*blend)(const Pixel* first, std::ptrdiff_t stride, std::span<const std::int32_t> weights,
                Pixel* out, int count);
  /// One channel of exactly `count` pixels, as `level * factor + offset`.
  void (*to_floats)(const Pixel* pixels, int count, int channel, float factor, float offset,
                    float* out);
};

/// Those that this CPU runs, the fastest first.
std::span<const Kernels> supported_kernels();

}  // namespace autotrainer::image
