// The inner loops of colour changes and warps. Highway includes this file once for each instruction
// set, and the compiler vectorizes the plain loops for each.

#include "image/pixel_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "image/pixel_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace autotrainer::image::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

HWY_INLINE int level_of(Pixel pixel, int channel) {
  return static_cast<int>((pixel >> (8 * channel)) & 255);
}

HWY_INLINE int grey_of(Pixel pixel) {  // These are the weights of ITU-R 601, in 16 bits.
  return ((level_of(pixel, 0) * 19595) + (level_of(pixel, 1) * 38470) +
          (level_of(pixel, 2) * 7471) + 0x8000) >>
         16;
}

HWY_INLINE Pixel blended(int other, int level, Blend blend) {
  const auto exact = static_cast<float>(other) + (blend.factor * static_cast<float>(level - other));
  return HWY_MIN(HWY_MAX(static_cast<int>(exact + blend.bias), 0), 255);
}

HWY_INLINE Pixel blended_with(int other, Pixel pixel, Blend blend) {
  return pixel_of(blended(other, level_of(pixel, 0), blend),
                  blended(other, level_of(pixel, 1), blend),
                  blended(other, level_of(pixel, 2), blend));
}

void level_loop(Pixel* pixels, int count, int level, Blend blend) {
  for (int x = 0; x < count; ++x) {
    pixels[x] = blended_with(level, pixels[x], blend);
  }
}

void saturation_loop(Pixel* pixels, int count, Blend blend) {
  for (int x = 0; x < count; ++x) {
    pixels[x] = blended_with(grey_of(pixels[x]), pixels[x], blend);
  }
}

/// Returns the sum that smooths a pixel, for the two channels that the mask 0x00FF00FF leaves.
HWY_INLINE Pixel smoothing_sum(const Pixel* centre, std::ptrdiff_t stride, int shift) {
  Pixel sum = 4 * ((*centre >> shift) & 0x00FF00FF);
  for (int y = -1; y <= 1; ++y) {
    for (int x = -1; x <= 1; ++x) {
      sum += (centre[(y * stride) + x] >> shift) & 0x00FF00FF;
    }
  }
  return sum;
}

HWY_INLINE Pixel sharpened(Pixel sum, int level, Blend blend) {
  const auto smooth = static_cast<int>((((sum & 0xFFFF) + 6) * 5042) >> 16);  // It divides by 13.
  return blended(smooth, level, blend);
}

void sharpness_loop(const Pixel* __restrict pixels, std::ptrdiff_t stride, int count, Blend blend,
                    Pixel* __restrict out) {
  for (int x = 0; x < count; ++x) {
    const Pixel red_and_blue = smoothing_sum(pixels + x, stride, 0);
    const Pixel green = smoothing_sum(pixels + x, stride, 8);
    out[x] = pixel_of(sharpened(red_and_blue, level_of(pixels[x], 0), blend),
                      sharpened(green, level_of(pixels[x], 1), blend),
                      sharpened(red_and_blue >> 16, level_of(pixels[x], 2), blend));
  }
}

void grey_loop(Pixel* pixels, int count) {
  for (int x = 0; x < count; ++x) {
    pixels[x] = grey_of(pixels[x]) * 0x010101;
  }
}

std::uint32_t sum_loop(const Pixel* pixels, int count) {
  std::uint32_t sum = 0;
  for (int x = 0; x < count; ++x) {
    sum += grey_of(pixels[x]);
  }
  return sum;
}

/// Returns the hue in 255ths of a turn. Where it is a whole number, the mix of floats and doubles
/// decides on which side it falls, and that mix is Pillow's.
HWY_INLINE int hue_of(int red, int green, int blue, int most, float spread) {
  const int falling = red == most ? blue : (green == most ? red : green);
  const int rising = red == most ? green : (green == most ? blue : red);
  const int sector = red == most ? 0 : (green == most ? 2 : 4);
  const double after = static_cast<float>(most - falling) / spread;
  const double before = static_cast<float>(most - rising) / spread;
  const double sixths = static_cast<float>(sector + after - before);
  const double turns = static_cast<float>((sixths + (sixths < 0 ? 6 : 0)) * (1.0 / 6));
  return static_cast<int>(turns * 255);
}

/// Returns `value * (1 - saturation * share)`, rounded, with the last two in 255ths.
HWY_INLINE int dimmed(int value, int saturation, int share) {
  const auto exact = static_cast<unsigned>(value * (65025 - (saturation * share)));
  return static_cast<int>((exact + 32512) / 65025);
}

void hue_loop(Pixel* pixels, int count, int shift) {
  for (int x = 0; x < count; ++x) {
    const int red = level_of(pixels[x], 0);
    const int green = level_of(pixels[x], 1);
    const int blue = level_of(pixels[x], 2);
    const int most = HWY_MAX(red, HWY_MAX(green, blue));
    const int spread = most - HWY_MIN(red, HWY_MIN(green, blue));
    const double ratio = static_cast<float>(spread) / static_cast<float>(HWY_MAX(most, 1));
    const auto saturation = static_cast<int>(ratio * 255);
    const int hue = hue_of(red, green, blue, most, static_cast<float>(HWY_MAX(spread, 1)));
    const int sixths = 6 * ((hue + shift) & 255);
    const int sector = ((sixths + 1) * 257) >> 16;  // It divides by 255.
    const int share = sixths - (255 * sector);
    const int least = dimmed(most, saturation, 255);
    const int middle = dimmed(most, saturation, sector % 2 == 1 ? share : 255 - share);
    // Each channel is at its greatest in two sectors, and at its least in the two opposite ones.
    const auto level = [&](int first) {
      const int offset = sector - first + (sector < first ? 6 : 0);
      return static_cast<Pixel>(offset < 2 ? most : (offset == 3 || offset == 4 ? least : middle));
    };
    pixels[x] = pixel_of(level(5), level(1), level(3));
  }
}

using Floats = hn::CappedTag<float, kLanes>;
using Ints = hn::RebindToSigned<Floats>;
using FloatLanes = hn::Vec<Floats>;
using IntLanes = hn::Vec<Ints>;

/// Where some pixels of the output lie in the input: the pixel before them, and how far beyond it.
struct Positions {
  std::array<std::int32_t, kLanes> is_inside;
  std::array<std::int32_t, kLanes> column;
  std::array<std::int32_t, kLanes> row;
  std::array<float, kLanes> right;
  std::array<float, kLanes> down;
};

template <bool kIsAffine>
HWY_INLINE void locate(const std::array<double, 8>& matrix, Size input, int first, int row,
                       Positions& out) {
  const auto [a, b, c, d, e, f, g, h] = matrix;
  const double y = row + 0.5;
  for (int i = 0; i < kLanes; ++i) {
    const double x = first + i + 0.5;
    const double depth = kIsAffine ? 1 : (g * x) + (h * y) + 1;
    const double column = ((a * x) + (b * y) + c) / depth;
    const double line = ((d * x) + (e * y) + f) / depth;
    const bool is_inside = column >= 0 && column < input.width && line >= 0 && line < input.height;
    const double from_left = is_inside ? column + 0.5 : 0;
    const double from_top = is_inside ? line + 0.5 : 0;
    out.is_inside[i] = is_inside ? 1 : 0;
    out.column[i] = static_cast<int>(from_left) - 1;
    out.row[i] = static_cast<int>(from_top) - 1;
    out.right[i] = static_cast<float>(from_left - static_cast<int>(from_left));
    out.down[i] = static_cast<float>(from_top - static_cast<int>(from_top));
  }
}

HWY_INLINE FloatLanes interpolate(const FloatLanes (&v)[2], FloatLanes t) {
  return hn::Add(v[0], hn::Mul(hn::Sub(v[1], v[0]), t));
}

/// This is the cubic whose slopes are the whole differences of the neighbours, as in Pillow's
/// warps.
HWY_INLINE FloatLanes interpolate(const FloatLanes (&v)[4], FloatLanes t) {
  const auto first = hn::Sub(v[0], v[1]);
  const auto cubic = hn::Sub(hn::Sub(v[3], v[2]), first);
  const auto square = hn::Sub(first, cubic);
  const auto sum = hn::Add(hn::Sub(v[2], v[0]), hn::Mul(t, hn::Add(square, hn::Mul(t, cubic))));
  return hn::Add(v[1], hn::Mul(t, sum));
}

template <int kTaps>
HWY_INLINE IntLanes sample(const Picture& input, const Positions& at, std::size_t lane) {
  const Ints ints;
  const auto tap = [&](const std::int32_t* first, int number, int length) HWY_ATTR {
    const auto position = hn::Add(hn::LoadU(ints, first), hn::Set(ints, number + 1 - (kTaps / 2)));
    return hn::Clamp(position, hn::Zero(ints), hn::Set(ints, length - 1));
  };
  const auto most = hn::Set(ints, 255);
  const auto right = hn::LoadU(Floats(), &at.right[lane]);
  FloatLanes rows[3][kTaps];
  for (int y = 0; y < kTaps; ++y) {
    const auto start = hn::Mul(tap(&at.row[lane], y, input.window.rows.end),
                               hn::Set(ints, static_cast<int>(input.stride)));
    FloatLanes levels[3][kTaps];
    for (int x = 0; x < kTaps; ++x) {
      const auto index = hn::Add(start, tap(&at.column[lane], x, input.window.columns.end));
      const auto pixels = hn::GatherIndex(ints, reinterpret_cast<const int*>(input.data), index);
      for (int c = 0; c < 3; ++c) {
        levels[c][x] = hn::ConvertTo(Floats(), hn::And(hn::ShiftRightSame(pixels, 8 * c), most));
      }
    }
    for (int c = 0; c < 3; ++c) {
      rows[c][y] = interpolate(levels[c], right);
    }
  }
  auto pixels = hn::Zero(ints);
  for (int c = 0; c < 3; ++c) {
    const auto level =
        hn::ConvertTo(ints, interpolate(rows[c], hn::LoadU(Floats(), &at.down[lane])));
    pixels = hn::Or(pixels, hn::ShiftLeftSame(hn::Clamp(level, hn::Zero(ints), most), 8 * c));
  }
  return pixels;
}

void warp_loop(const Picture& input, const std::array<double, 8>& matrix, Filter filter, Pixel fill,
               int row, int count, Pixel* out) {
  const Ints ints;
  const auto size = input.window.size();
  Positions at;
  for (int first = 0; first < count; first += kLanes) {
    matrix[6] == 0 && matrix[7] == 0 ? locate<true>(matrix, size, first, row, at)
                                     : locate<false>(matrix, size, first, row, at);
    for (std::size_t lane = 0; lane < kLanes; lane += hn::Lanes(ints)) {
      const auto is_inside = hn::Gt(hn::LoadU(ints, &at.is_inside[lane]), hn::Zero(ints));
      auto pixels = hn::Set(ints, static_cast<int>(fill));
      if (!hn::AllFalse(ints, is_inside)) {
        const auto inside =
            filter == Filter::bilinear ? sample<2>(input, at, lane) : sample<4>(input, at, lane);
        pixels = hn::IfThenElse(is_inside, inside, pixels);
      }
      hn::StoreU(pixels, ints, reinterpret_cast<int*>(out + first + lane));
    }
  }
}

}  // namespace autotrainer::image::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::image {

HWY_EXPORT(level_loop);
HWY_EXPORT(saturation_loop);
HWY_EXPORT(sharpness_loop);
HWY_EXPORT(grey_loop);
HWY_EXPORT(sum_loop);
HWY_EXPORT(hue_loop);
HWY_EXPORT(warp_loop);

void blend_with_level(Pixel* pixels, int count, int level, Blend blend) {
  HWY_DYNAMIC_DISPATCH(level_loop)(pixels, count, level, blend);
}

void blend_with_grey(Pixel* pixels, int count, Blend blend) {
  HWY_DYNAMIC_DISPATCH(saturation_loop)(pixels, count, blend);
}

void blend_with_smooth(const Pixel* pixels, std::ptrdiff_t stride, int count, Blend blend,
                       Pixel* out) {
  HWY_DYNAMIC_DISPATCH(sharpness_loop)(pixels, stride, count, blend, out);
}

void make_grey(Pixel* pixels, int count) { HWY_DYNAMIC_DISPATCH(grey_loop)(pixels, count); }

std::uint32_t sum_of_grey(const Pixel* pixels, int count) {
  return HWY_DYNAMIC_DISPATCH(sum_loop)(pixels, count);
}

void shift_hue(Pixel* pixels, int count, int shift) {
  HWY_DYNAMIC_DISPATCH(hue_loop)(pixels, count, shift);
}

void warp_row(const Picture& input, const std::array<double, 8>& matrix, Filter filter, Pixel fill,
              int row, int count, Pixel* out) {
  HWY_DYNAMIC_DISPATCH(warp_loop)(input, matrix, filter, fill, row, count, out);
}

}  // namespace autotrainer::image
#endif
