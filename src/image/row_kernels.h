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

/// Mirrors a block along its diagonal. It writes whole tiles: `columns` is rounded up to 4, and
/// `rows` to kLanes.
void transpose(const Pixel* from, std::ptrdiff_t from_stride, Pixel* to, std::ptrdiff_t to_stride,
               int rows, int columns);

/// Returns Fletcher's checksum in 32 lanes, as one number. It shows damage, but is no hash.
std::uint64_t checksum_of(std::span<const std::uint8_t> bytes);

// The functions below take exactly `count` values or pixels.

/// Does for floats what `blend` does for pixels.
void sum_rows(const float* first, std::ptrdiff_t stride, std::span<const float> weights, float* out,
              int count);
void round_to_levels(float* values, std::ptrdiff_t count);

struct ChannelScale {
  float divisor;
  float mean;
  float std;
};

/// Writes one channel as `(level / divisor - mean) / std`, rounding after each step as torch does.
void to_floats(const Pixel* pixels, int count, int channel, ChannelScale scale, float* out);

// These two convert from and to pixels of one or three bytes.
void from_bytes(const std::uint8_t* bytes, int count, int channels, Pixel* out);
void to_bytes(const Pixel* pixels, int count, int channels, std::uint8_t* out);
/// Packs three rows of bytes that lie `stride` apart.
void from_planes(const std::uint8_t* red, std::ptrdiff_t stride, int count, Pixel* out);

}  // namespace autotrainer::image
