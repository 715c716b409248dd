#pragma once

// Declares the decoders that turn an image file or an array of bytes into pixels.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <stdexcept>

#include "image/picture.h"

namespace autotrainer::image {

/// The error for a file that is of another format, damaged or unreadable. Another decoder may still
/// be able to read it.
class Undecodable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A callback that gets an image's size before any pixel is decoded, and returns the window of
/// pixels that is needed.
using WindowFor = std::function<Window(Size)>;

/// An image as bytes in memory, with any strides.
struct Array {
  const std::uint8_t* data = nullptr;
  Size size = {};
  int channels = 3;
  std::ptrdiff_t row_stride = 0;
  std::ptrdiff_t column_stride = 0;
  std::ptrdiff_t channel_stride = 0;
};

// Each decoder returns at least the needed window. Files are read as RGB, with the same pixels as
// Pillow's `convert` gives.
Picture decode(const Array& array, const WindowFor& window_for, Scratch& scratch);
/// Decodes a file, choosing the format by its content and not by its name.
Picture decode(const std::filesystem::path& file, const WindowFor& window_for, Scratch& scratch);
Picture decode_jpeg(std::span<const std::uint8_t> file, const WindowFor& window_for,
                    Scratch& scratch);
Picture decode_png(std::span<const std::uint8_t> file, const WindowFor& window_for,
                   Scratch& scratch);

}  // namespace autotrainer::image
