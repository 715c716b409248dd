#pragma once

// Describes what crops, pads, flips and resizes do to one image, before any pixel is decoded.

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "image/dice.h"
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
  bool always_across_first = false;  ///< Otherwise the axis that shrinks far more comes first.

  Size mapped() const {
    return {.height = static_cast<int>(rows.size()), .width = static_cast<int>(columns.size())};
  }
};

struct Geometry {
  std::vector<Stage> stages = {};
  /// The padding colours. Where two meet, the later one covers the earlier.
  std::vector<Pixel> fills = {};
};

/// Returns the span of input positions that a map reads. It is never empty, even where all is fill,
/// so that no later step has that case.
Span read_by(std::span<const int> map);

/// Throws unless an image of this size is within the limit. `verb` begins the message.
void check_pixel_limit(const char* verb, std::int64_t height, std::int64_t width,
                       std::int64_t pixel_limit);

/// Reduces an image's consecutive crops, pads, flips and resizes to one geometry. Each throws if
/// the image is too small for it, or would grow beyond the limit.
class GeometryBuilder {
 public:
  GeometryBuilder(Size source, std::int64_t pixel_limit);

  Size size() const { return geometry_.stages.back().mapped(); }
  Geometry finish() && { return std::move(geometry_); }

  bool always_across_first = false;  ///< It holds for the resizes that are added from now on.

  void add(const Resize& given, Dice& dice);
  void add(const CenterCrop& given, Dice& dice);
  void add(const Crop& given, Dice& dice);
  void add(const Pad& given, Dice& dice);
  void add(const RandomCrop& given, Dice& dice);
  void add(const RandomResizedCrop& given, Dice& dice);
  void add(const RandomHorizontalFlip& given, Dice& dice);
  void add(const RandomVerticalFlip& given, Dice& dice);

 private:
  using Margins = std::array<std::int64_t, 4>;

  Stage& stage() { return geometry_.stages.back(); }
  void begin_stage(Size input);
  void crop(int top, int left, Size kept);
  void pad(const Margins& margins, Padding mode, Pixel fill);
  void resize(std::int64_t height, std::int64_t width, Filter filter);
  void crop_to_nearest_ratio(const Range& allowed);

  Geometry geometry_;
  std::int64_t pixel_limit_;
};

/// Throws unless the window lies within an image of that size.
void check_within(const Crop& window, Size size);

/// Returns the sides of a rectangle with a random share of `area` and a random ratio: first the
/// side that the ratio lengthens, then the other.
std::array<double, 2> draw_sides(double area, const Range& scale, const Range& ratio, Dice& dice);

}  // namespace autotrainer::image
