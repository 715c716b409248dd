#pragma once

// Defines the image pipeline's pixel format, its views of pixels and its working memory.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "autotrainer/image/transforms.h"

namespace autotrainer::image {

/// A pixel with red in the lowest byte, then green and blue. A grey image uses red alone. The
/// highest byte is unused.
using Pixel = std::uint32_t;
static_assert(std::endian::native == std::endian::little, "decoders write pixels as bytes");

constexpr Pixel pixel_of(Pixel red, Pixel green, Pixel blue) {
  return red | (green << 8) | (blue << 16);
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
};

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

/// One thread's working memory, which is reused from one image to the next.
class Scratch {
 public:
  /// Returns an uninitialized picture that is valid until `reset`.
  Picture take(const Window& window) {
    const auto stride = (window.columns.length() + kLanes - 1) / kLanes * kLanes;
    const auto pixels = (static_cast<std::size_t>(stride) * window.rows.length()) + kLanes;
    if (used_ == buffers_.size()) {
      buffers_.emplace_back();
    }
    auto& buffer = buffers_[used_++];
    if (buffer.size < pixels) {
      buffer = {};
      buffer = {.pixels = std::make_unique_for_overwrite<Pixel[]>(pixels), .size = pixels};
    }
    return {.data = buffer.pixels.get(), .stride = stride, .window = window};
  }

  void reset() { used_ = 0; }

  std::vector<std::uint8_t> file;

 private:
  struct Buffer {
    std::unique_ptr<Pixel[]> pixels = {};
    std::size_t size = 0;
  };

  std::vector<Buffer> buffers_;
  std::size_t used_ = 0;
};

}  // namespace autotrainer::image
