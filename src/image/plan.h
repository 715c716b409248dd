#pragma once

// Describes all that a list of transforms does to one image, with its random parameters drawn. A
// plan needs only the image's size, and can be carried out later on any thread.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "image/augmentations.h"
#include "image/form.h"
#include "image/geometry.h"
#include "image/warps.h"

#pragma GCC visibility push(default)
namespace autotrainer::image {

struct Blur {
  Size kernel_size;
  float sigma;
};

/// Overwrites a window, with a value for each channel or for each channel of each pixel.
struct Patch {
  Window window;
  std::vector<float> values;
};

/// Computes `(value / divisor - mean) / std`, and so makes planes of packed pixels.
struct Scale {
  float divisor = 1;
  std::array<float, 3> mean = {0, 0, 0};
  std::array<float, 3> std = {1, 1, 1};
};

struct Operation {
  /// An image is held as packed pixels until a Scale, and again after a ToImage. On packed pixels,
  /// an operation computes as Pillow does.
  std::variant<Geometry, Adjust, Grayscale, Warp, Blur, Patch, Scale, ToImage> what;
  bool is_on_bytes = true;  ///< Whether the values are whole levels up to 255, even in planes.
  bool rounds_blends = true;
};

struct Plan {
  std::vector<Operation> operations = {};
  /// How many of the first operations are the same in every epoch, and leave packed pixels.
  std::size_t fixed = 0;
  Form input = {};
  Form output = {};
  Size size = {};  ///< That of the output.

  std::size_t bytes() const {
    const std::size_t each = output.kind == Kind::floats ? sizeof(float) : 1;
    return each * output.channels * size.height * size.width;
  }
};

/// Returns the window of an input of that size which the plan reads, and changes the plan to take
/// just that window as its input.
Window narrow_input(Plan& plan, Size size);

/// Has all later plans round as Pillow did before version 13: it cut the fraction off a blend, and
/// nearly always resized the rows first.
void follow_older_pillow(bool is_older);

/// Makes the plan for one image. The transforms must be valid, and apply to the image's form. Each
/// throws if the image is too small for it, or would grow beyond the limit.
class Planner {
 public:
  Planner(Size size, Form form, std::int64_t pixel_limit);

  Size size() const { return geometry_ ? geometry_->size() : plan_.size; }
  Form form() const { return plan_.output; }

  void add(std::span<const Transform> transforms, Dice& dice);
  // These two are for steps whose parameters the caller has drawn.
  void add(const Warp& warp);
  void overwrite(const Crop& window, std::vector<float> values);
  /// Says that what follows differs between epochs, although its transforms draw nothing.
  void end_fixed_part();
  Plan finish() &&;

 private:
  class Adder;

  void push(decltype(Operation::what) what);
  void end_geometry();
  void unpack();

  Plan plan_;
  std::int64_t pixel_limit_;
  std::optional<GeometryBuilder> geometry_;
  bool is_fixed_ = true;
  /// While a tensor is still packed, this is what will make its planes. Crops and flips are cheaper
  /// before it.
  std::optional<Scale> pending_;
  bool is_packed_;
};

}  // namespace autotrainer::image
#pragma GCC visibility pop
