#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <stdexcept>

#include "image/picture.h"

namespace autotrainer::image {

/// The file is of another format, damaged or unreadable. Another decoder may know better.
class Undecodable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Told an image's size before any pixel is decoded, it says which ones are needed.
using WindowFor = std::function<Window(Size)>;

/// Bytes in memory, with any strides.
struct Array {
  const std::uint8_t* data = nullptr;
  Size size = {};
  int channels = 3;
  std::ptrdiff_t row_stride = 0;
  std::ptrdiff_t column_stride = 0;
  std::ptrdiff_t channel_stride = 0;
};

// Each gives at least the needed window. Files come as RGB, with the pixels of Pillow's `convert`.
Picture decode(const Array& array, const WindowFor& window_for, Scratch& scratch);
/// By the file's content, whatever its name.
Picture decode(const std::filesystem::path& file, const WindowFor& window_for, Scratch& scratch);
Picture decode_jpeg(std::span<const std::uint8_t> file, const WindowFor& window_for,
                    Scratch& scratch);
Picture decode_png(std::span<const std::uint8_t> file, const WindowFor& window_for,
                   Scratch& scratch);

}  // namespace autotrainer::image
