#pragma once

// Defines the image pipeline's pixel format, its views of pixels and its working memory.

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "autotrainer/image/transforms.h"

namespace autotrainer::image {

/// A pixel with red in the lowest byte, then green and blue. In a grey image the three are equal.
/// The highest byte is unused.
using Pixel = std::uint32_t;
static_assert(std::endian::native == std::endian::little, "decoders write pixels as bytes");

constexpr Pixel pixel_of(Pixel red, Pixel green, Pixel blue) {
  return red | (green << 8) | (blue << 16);
}

constexpr Pixel pixel_of(const Colour& colour) { return pixel_of(colour[0], colour[1], colour[2]); }

/// Returns a float's byte. As in a cast by NumPy or torch, a value beyond the range wraps around.
inline Pixel byte_of(float value) {
  return std::abs(value) < 1e9F ? static_cast<int>(value) & 255 : 0;
}

/// The number of pixels in the widest SIMD vector. Kernels may read and write that far past a row's
/// end.
inline constexpr int kLanes = 16;

struct Span {
  int begin = 0;
  int end = 0;

  int length() const { return end - begin; }
  bool operator==(const Span&) const = default;
};

struct Window {
  Span rows = {};
  Span columns = {};

  Size size() const { return {.height = rows.length(), .width = columns.length()}; }
};

inline Window whole(Size size) {
  return {.rows = {.end = size.height}, .columns = {.end = size.width}};
}

/// The part of an image that is in memory. Coordinates are those of the whole image.
struct Picture {
  Pixel* data = nullptr;
  std::ptrdiff_t stride = 0;
  Window window = {};

  Pixel* at(int row, int column) const {
    return data + ((row - window.rows.begin) * stride) + (column - window.columns.begin);
  }
  Pixel* row(int number) const { return at(number, window.columns.begin); }
};

/// A whole image as a tensor holds it: a plane of floats for each channel, without gaps.
struct Planes {
  float* data = nullptr;
  Size size = {};
  int channels = 0;

  std::ptrdiff_t area() const { return std::ptrdiff_t{size.height} * size.width; }
  float* plane(int channel) const { return data + (channel * area()); }
  float* row(int channel, int number) const {
    return plane(channel) + (std::ptrdiff_t{number} * size.width);
  }
};

/// One thread's working memory, which is reused from one image to the next.
class Scratch {
 public:
  /// Returns an uninitialized picture that is valid until `reset`.
  Picture take(const Window& window) {
    const auto stride = (window.columns.length() + kLanes - 1) / kLanes * kLanes;
    const auto pixels = (static_cast<std::size_t>(stride) * window.rows.length()) + kLanes;
    return {.data = pixels_.take(pixels), .stride = stride, .window = window};
  }

  /// Returns uninitialized planes that are valid until `reset`.
  Planes take(Size size, int channels) {
    const auto values = static_cast<std::size_t>(size.height) * size.width * channels;
    return {.data = floats_.take(values), .size = size, .channels = channels};
  }

  void reset() { pixels_.used = floats_.used = 0; }

  std::vector<std::uint8_t> file;    ///< The content of the file that is being decoded.
  std::vector<std::uint8_t> stored;  ///< The rows that are being read from the cache.

 private:
  template <typename Value>
  struct Buffers {
    struct Buffer {
      std::unique_ptr<Value[]> values = {};
      std::size_t size = 0;
    };

    Value* take(std::size_t size) {
      if (used == all.size()) {
        all.emplace_back();
      }
      auto& buffer = all[used++];
      if (buffer.size < size) {
        buffer = {};
        buffer = {.values = std::make_unique_for_overwrite<Value[]>(size), .size = size};
      }
      return buffer.values.get();
    }

    std::vector<Buffer> all;
    std::size_t used = 0;
  };

  Buffers<Pixel> pixels_;
  Buffers<float> floats_;
};

}  // namespace autotrainer::image
