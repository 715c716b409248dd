// The inner loops of the image pipeline. Highway includes this file once for each instruction set.

#include "image/row_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "image/row_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace autotrainer::image::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Each lane holds one pixel, and each channel has its own sum, so no shuffle is needed.
void blend_lanes(const Pixel* first, std::ptrdiff_t stride, std::span<const std::int32_t> weights,
                 Pixel* out, int count) {
  const hn::CappedTag<std::int32_t, kLanes> ints;
  const hn::RebindToUnsigned<decltype(ints)> words;
  const auto most = hn::Set(ints, 255);
  for (int x = 0; x < count; x += static_cast<int>(hn::Lanes(ints))) {
    auto red = hn::Set(ints, 1 << (kWeightBits - 1));
    auto green = red;
    auto blue = red;
    for (std::size_t tap = 0; tap < weights.size(); ++tap) {
      const auto* row = first + x + (static_cast<std::ptrdiff_t>(tap) * stride);
      const auto pixels = hn::BitCast(ints, hn::LoadU(words, row));
      const auto weight = hn::Set(ints, weights[tap]);
      red = hn::Add(red, hn::Mul(hn::And(pixels, most), weight));
      green = hn::Add(green, hn::Mul(hn::And(hn::ShiftRight<8>(pixels), most), weight));
      blue = hn::Add(blue, hn::Mul(hn::And(hn::ShiftRight<16>(pixels), most), weight));
    }
    red = hn::Clamp(hn::ShiftRight<kWeightBits>(red), hn::Zero(ints), most);
    green = hn::Clamp(hn::ShiftRight<kWeightBits>(green), hn::Zero(ints), most);
    blue = hn::Clamp(hn::ShiftRight<kWeightBits>(blue), hn::Zero(ints), most);
    const auto blended = hn::Or(red, hn::Or(hn::ShiftLeft<8>(green), hn::ShiftLeft<16>(blue)));
    hn::StoreU(hn::BitCast(words, blended), words, out + x);
  }
}

/// The compiler vectorizes this loop, and its remainder, for each instruction set.
void convert_levels(const Pixel* __restrict pixels, int count, int channel, float factor,
                    float offset, float* __restrict out) {
  for (int x = 0; x < count; ++x) {
    const auto level = static_cast<std::int32_t>((pixels[x] >> (8 * channel)) & 255);
    out[x] = (static_cast<float>(level) * factor) + offset;
  }
}

}  // namespace autotrainer::image::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::image {

HWY_EXPORT(blend_lanes);
HWY_EXPORT(convert_levels);

void blend(const Pixel* first, std::ptrdiff_t stride, std::span<const std::int32_t> weights,
           Pixel* out, int count) {
  HWY_DYNAMIC_DISPATCH(blend_lanes)(first, stride, weights, out, count);
}

void to_floats(const Pixel* pixels, int count, int channel, float factor, float offset,
               float* out) {
  HWY_DYNAMIC_DISPATCH(convert_levels)(pixels, count, channel, factor, offset, out);
}

}  // namespace autotrainer::image
#endif
