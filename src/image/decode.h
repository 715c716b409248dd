#pragma once

// Declares the decoders that turn an image file or an array of bytes into pixels.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <stdexcept>

#include "image/picture.h"

#pragma GCC visibility push(default)
namespace autotrainer::image {

/// The error for a file that is of another format, damaged or unreadable. Another decoder may still
/// be able to read it.
class Undecodable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

using Content = std::span<const std::uint8_t>;  ///< That of an image file.

/// An image as bytes in memory, with any strides.
struct Array {
  const std::uint8_t* data = nullptr;
  Size size = {};
  int channels = 3;
  std::ptrdiff_t row_stride = 0;
  std::ptrdiff_t column_stride = 0;
  std::ptrdiff_t channel_stride = 0;
};

/// Reads a file into the scratch memory, where it stays until the next is read.
Content read_file(const std::filesystem::path& file, Scratch& scratch);

// These choose the format by the file's content, and throw Undecodable.
Size size_of(Content file);
/// Returns true if the file's structure shows that it will decode, which takes a hundredth of the
/// time. False says nothing about it.
bool is_surely_intact(Content file);

// Each decoder returns at least the window, which lies within the image. Files are read as RGB,
// with the same pixels as Pillow's `convert` gives.
Picture decode(const Array& array, const Window& window, Scratch& scratch);
Picture decode(Content file, const Window& window, Scratch& scratch);

// These are the same for each format.
Size size_of_jpeg(Content file);
Size size_of_png(Content file);
Size size_of_webp(Content file);
bool is_intact_jpeg(Content file);
bool is_intact_png(Content file);
Picture decode_jpeg(Content file, Window window, Scratch& scratch);
Picture decode_png(Content file, const Window& window, Scratch& scratch);
Picture decode_webp(Content file, const Window& window, Scratch& scratch);

/// Returns whether this build has libwebp.
bool decodes_webp();

}  // namespace autotrainer::image
#pragma GCC visibility pop
