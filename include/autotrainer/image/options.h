#pragma once

// Declares the options of the image pipeline: its transforms, output values, threads and limits.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "autotrainer/image/transforms.h"

#pragma GCC visibility push(default)
namespace autotrainer::image {

struct Decoded {
  Size size = {};
  std::vector<std::uint8_t> rgb = {};  ///< The pixels row by row, three bytes each.
};

/// The default limit on an image's pixels, which is Pillow's limit too.
inline constexpr std::int64_t kPixelLimit = 178'956'970;

struct Options {
  std::vector<Transform> transforms = {};
  Values values = Values::unit;  ///< It applies at the end, unless a transform has made a tensor.
  /// The mean and standard deviation to normalize with at the end: one number, or one for each
  /// channel.
  std::vector<double> mean = {0};
  std::vector<double> std = {1};
  /// The number of worker threads, beside the thread that takes the batches, which also works. The
  /// default is one for each of the rank's other cores.
  std::optional<int> threads = {};
  /// The most pixels that a decoded or transformed image may have.
  std::int64_t pixel_limit = kPixelLimit;
  /// A fallback decoder for files that are not valid JPEG, PNG or WebP. It runs on the thread that
  /// takes the batches.
  std::function<Decoded(const std::filesystem::path&)> decoder = {};
};

/// Throws std::invalid_argument unless the options are valid for images with that many channels.
void validate(const Options& options, int channels);

}  // namespace autotrainer::image
#pragma GCC visibility pop
