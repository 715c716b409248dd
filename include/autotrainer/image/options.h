#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "autotrainer/image/transforms.h"

namespace autotrainer::image {

enum class Values : std::uint8_t {
  unit,    ///< Floats from 0 to 1, as ToTensor gives.
  levels,  ///< Floats from 0 to 255.
  bytes
};

struct Decoded {
  Size size = {};
  std::vector<std::uint8_t> rgb = {};  ///< Row by row, three bytes a pixel.
};

/// Pillow's limit too.
inline constexpr std::int64_t kPixelLimit = 178'956'970;

struct Options {
  std::vector<Transform> transforms = {};
  Values values = Values::unit;
  /// Normalize: one number, or one for each channel.
  std::vector<double> mean = {0};
  std::vector<double> std = {1};
  /// Beside the thread that takes the batches, which helps. By default, the rank's other cores.
  std::optional<int> threads = {};
  /// No larger image is decoded or made.
  std::int64_t pixel_limit = kPixelLimit;
  /// Reads the files that are no sound JPEG or PNG, on the thread that takes the batches.
  std::function<Decoded(const std::filesystem::path&)> decoder = {};
};

/// Throws std::invalid_argument unless images of that many channels can be made so.
void validate(const Options& options, int channels);

}  // namespace autotrainer::image
