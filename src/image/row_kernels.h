#pragma once

// The inner loops of the image pipeline. Highway picks the widest instruction set that the CPU
// has, and all of them give the same bits.

#include <cstddef>
#include <cstdint>
#include <span>

#include "image/picture.h"

namespace autotrainer::image {

/// The fractional bits of a weight. With 8 for a level, that leaves room for overshoot and sign.
inline constexpr int kWeightBits = 22;

/// Writes the weighted sum of rows that lie `stride` apart. `count` is rounded up to kLanes.
void blend(const Pixel* first, std::ptrdiff_t stride, std::span<const std::int32_t> weights,
           Pixel* out, int count);

/// Writes one channel of exactly `count` pixels, as `level * factor + offset`.
void to_floats(const Pixel* pixels, int count, int channel, float factor, float offset, float* out);

}  // namespace autotrainer::image
