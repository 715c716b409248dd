#pragma once

// The inner loops of colour changes and warps on packed pixels, with Pillow's rounding. Each takes
// one row, and gives the same bits with every instruction set.

#include <array>
#include <cstdint>

#include "image/picture.h"

namespace autotrainer::image {

struct Blend {
  float factor;  ///< 0 gives the other image, 1 the pixels as they are, and more goes beyond them.
  float bias;    ///< It is added before the fraction is cut off.
};

void blend_with_level(Pixel* pixels, int count, int level, Blend blend);
void blend_with_grey(Pixel* pixels, int count, Blend blend);
/// The other image is the smoothed one, for which this reads one pixel beyond the row on all sides.
void blend_with_smooth(const Pixel* pixels, std::ptrdiff_t stride, int count, Blend blend,
                       Pixel* out);

void make_grey(Pixel* pixels, int count);
std::uint32_t sum_of_grey(const Pixel* pixels, int count);
/// Turns the hue by `shift` 256ths of a turn.
void shift_hue(Pixel* pixels, int count, int shift);

/// Writes a row of a warp by the bilinear or bicubic filter. `count` is rounded up to kLanes.
void warp_row(const Picture& input, const std::array<double, 8>& matrix, Filter filter, Pixel fill,
              int row, int count, Pixel* out);

}  // namespace autotrainer::image
