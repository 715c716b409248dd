#pragma once

// Describes what a list of transforms does to one image, worked out before any pixel is decoded.

#include <cstdint>
#include <span>
#include <vector>

#include "image/picture.h"

namespace autotrainer::image {

/// Maps each output position along an axis to an input position, or to -1 - n for the n-th fill
/// colour.
using AxisMap = std::vector<int>;

/// A sequence of crops, pads and flips, and the resize that follows it.
struct Stage {
  AxisMap rows = {};
  AxisMap columns = {};
  Size resized = {};  ///< The size after the resize; empty in the last stage, and only there.
  Filter filter = Filter::bilinear;

  Size mapped() const {
    return {.height = static_cast<int>(rows.size()), .width = static_cast<int>(columns.size())};
  }
};

struct Geometry {
  std::vector<Stage> stages = {};
  /// The padding colours. Where two meet, the later one covers the earlier.
  std::vector<Pixel> fills = {};
};

/// Returns the geometry of one image, drawing the random parameters from `seed` alone. Throws if
/// the image is too small for a crop, or is or becomes larger than `pixel_limit`.
Geometry draw_geometry(Size source, std::span<const Transform> transforms, std::uint64_t seed,
                       std::int64_t pixel_limit);

}  // namespace autotrainer::image
