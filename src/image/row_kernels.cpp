// The inner loops of the image pipeline. Highway includes this file once for each instruction set.

#include "image/row_kernels.h"

#include <algorithm>
#include <array>
#include <cstring>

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

#if HWY_TARGET != HWY_SCALAR
/// Returns four pixels of every fourth of these rows, from the `first`.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_fours(Tag tag, const Pixel* const* first, std::ptrdiff_t column) {
  if constexpr (hn::MaxLanes(Tag()) <= 4) {
    return hn::LoadU(tag, *first + column);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_fours(half, first + hn::MaxLanes(half), column),
                       load_fours(half, first, column));
  }
}
#endif

/// Shuffles stay within four pixels, which is cheap, since the loads have placed each four.
void transpose_tiles(const Pixel* from, std::ptrdiff_t from_stride, Pixel* to,
                     std::ptrdiff_t to_stride, int rows, int columns) {
  const hn::CappedTag<Pixel, kLanes> tag;
  const auto lanes = static_cast<int>(hn::Lanes(tag));
  for (int y = 0; y < rows; y += lanes) {
    std::array<const Pixel*, kLanes> starts{};
    for (int i = 0; i < kLanes; ++i) {
      starts[i] = from + (std::min(y + i, rows - 1) * from_stride);
    }
#if HWY_TARGET == HWY_SCALAR
    for (std::ptrdiff_t x = 0; x < columns; ++x) {
      to[(x * to_stride) + y] = starts[0][x];
    }
#else
    for (std::ptrdiff_t x = 0; x < columns; x += 4) {
      const auto row = [&](int i) HWY_ATTR { return load_fours(tag, &starts[i], x); };
      const auto left_even = hn::InterleaveLower(tag, row(0), row(2));
      const auto left_odd = hn::InterleaveLower(tag, row(1), row(3));
      const auto right_even = hn::InterleaveUpper(tag, row(0), row(2));
      const auto right_odd = hn::InterleaveUpper(tag, row(1), row(3));
      Pixel* out = to + (x * to_stride) + y;
      hn::StoreU(hn::InterleaveLower(tag, left_even, left_odd), tag, out);
      hn::StoreU(hn::InterleaveUpper(tag, left_even, left_odd), tag, out + to_stride);
      hn::StoreU(hn::InterleaveLower(tag, right_even, right_odd), tag, out + (2 * to_stride));
      hn::StoreU(hn::InterleaveUpper(tag, right_even, right_odd), tag, out + (3 * to_stride));
    }
#endif
  }
}

// The compiler vectorizes the loops below, and their remainders, for each instruction set.

std::uint64_t sum_words(std::span<const std::uint8_t> bytes) {
  using Words = std::array<std::uint32_t, 32>;
  Words sums{};
  Words sums_of_sums{};
  for (std::size_t first = 0; first < bytes.size(); first += sizeof(Words)) {
    Words words{};
    first + sizeof(Words) <= bytes.size()
        ? std::memcpy(words.data(), &bytes[first], sizeof(Words))
        : std::memcpy(words.data(), &bytes[first], bytes.size() - first);
    for (std::size_t i = 0; i < words.size(); ++i) {
      sums[i] += words[i];
      sums_of_sums[i] += sums[i] ^ (sums[i] >> 15);  // The shift keeps high bits from getting lost.
    }
  }
  std::uint32_t low = 0;
  std::uint32_t high = 0;
  for (std::uint32_t i = 0; i < sums.size(); ++i) {
    const std::uint32_t odd = 0x9E3779B1 * ((2 * i) + 1);
    low += sums[i] * odd;
    high += sums_of_sums[i] * odd;
  }
  return (std::uint64_t{high} << 32) | low;
}

void sum_floats(const float* __restrict first, std::ptrdiff_t stride,
                std::span<const float> weights, float* __restrict out, int count) {
  std::fill_n(out, count, 0);
  for (const float weight : weights) {
    for (int x = 0; weight != 0 && x < count; ++x) {
      out[x] += weight * first[x];
    }
    first += stride;
  }
}

void round_floats(float* values, std::ptrdiff_t count) {
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    values[i] = __builtin_rintf(HWY_MIN(HWY_MAX(values[i], 0.0F), 255.0F));
  }
}

void convert_levels(const Pixel* __restrict pixels, int count, int channel, ChannelScale scale,
                    float* __restrict out) {
  for (int x = 0; x < count; ++x) {
    const auto level = static_cast<std::int32_t>((pixels[x] >> (8 * channel)) & 255);
    out[x] = ((static_cast<float>(level) / scale.divisor) - scale.mean) / scale.std;
  }
}

void pack_planes(const std::uint8_t* __restrict red, std::ptrdiff_t stride, int count,
                 Pixel* __restrict out) {
  for (int x = 0; x < count; ++x) {
    out[x] = pixel_of(red[x], red[stride + x], red[(2 * stride) + x]);
  }
}

void pack_triples(const std::uint8_t* bytes, int count, Pixel* out) {
  const hn::CappedTag<std::uint8_t, std::size_t{2} * kLanes> tag;
  const auto lanes = static_cast<std::ptrdiff_t>(hn::Lanes(tag));
  std::ptrdiff_t x = 0;
  for (auto red = hn::Zero(tag), green = red, blue = red; x + lanes <= count; x += lanes) {
    hn::LoadInterleaved3(tag, bytes + (3 * x), red, green, blue);
    hn::StoreInterleaved4(red, green, blue, hn::Zero(tag), tag,
                          reinterpret_cast<std::uint8_t*>(out + x));
  }
  for (; x < count; ++x) {
    out[x] = pixel_of(bytes[3 * x], bytes[(3 * x) + 1], bytes[(3 * x) + 2]);
  }
}

void unpack_pixels(const Pixel* __restrict pixels, int count, int channels,
                   std::uint8_t* __restrict out) {
  for (std::ptrdiff_t x = 0; channels == 1 && x < count; ++x) {
    out[x] = pixels[x];
  }
  for (std::ptrdiff_t x = 0; channels == 3 && x < count; ++x) {
    out[3 * x] = pixels[x];
    out[(3 * x) + 1] = pixels[x] >> 8;
    out[(3 * x) + 2] = pixels[x] >> 16;
  }
}

}  // namespace autotrainer::image::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::image {

HWY_EXPORT(blend_lanes);
HWY_EXPORT(transpose_tiles);
HWY_EXPORT(sum_words);
HWY_EXPORT(sum_floats);
HWY_EXPORT(round_floats);
HWY_EXPORT(convert_levels);
HWY_EXPORT(pack_planes);
HWY_EXPORT(pack_triples);
HWY_EXPORT(unpack_pixels);

void blend(const Pixel* first, std::ptrdiff_t stride, std::span<const std::int32_t> weights,
           Pixel* out, int count) {
  HWY_DYNAMIC_DISPATCH(blend_lanes)(first, stride, weights, out, count);
}

void transpose(const Pixel* from, std::ptrdiff_t from_stride, Pixel* to, std::ptrdiff_t to_stride,
               int rows, int columns) {
  HWY_DYNAMIC_DISPATCH(transpose_tiles)(from, from_stride, to, to_stride, rows, columns);
}

std::uint64_t checksum_of(std::span<const std::uint8_t> bytes) {
  return HWY_DYNAMIC_DISPATCH(sum_words)(bytes);
}

void sum_rows(const float* first, std::ptrdiff_t stride, std::span<const float> weights, float* out,
              int count) {
  HWY_DYNAMIC_DISPATCH(sum_floats)(first, stride, weights, out, count);
}

void round_to_levels(float* values, std::ptrdiff_t count) {
  HWY_DYNAMIC_DISPATCH(round_floats)(values, count);
}

void to_floats(const Pixel* pixels, int count, int channel, ChannelScale scale, float* out) {
  HWY_DYNAMIC_DISPATCH(convert_levels)(pixels, count, channel, scale, out);
}

void from_planes(const std::uint8_t* red, std::ptrdiff_t stride, int count, Pixel* out) {
  HWY_DYNAMIC_DISPATCH(pack_planes)(red, stride, count, out);
}

void from_bytes(const std::uint8_t* bytes, int count, int channels, Pixel* out) {
  if (channels == 1) {
    from_planes(bytes, 0, count, out);
  } else {
    HWY_DYNAMIC_DISPATCH(pack_triples)(bytes, count, out);
  }
}

void to_bytes(const Pixel* pixels, int count, int channels, std::uint8_t* out) {
  HWY_DYNAMIC_DISPATCH(unpack_pixels)(pixels, count, channels, out);
}

}  // namespace autotrainer::image
#endif
