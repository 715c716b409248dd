#pragma once

// Declares the geometric image transforms, with torchvision's defaults and random distributions.

#include <array>
#include <cstdint>
#include <variant>

#pragma GCC visibility push(default)
namespace autotrainer::image {

struct Size {
  int height = 0;
  int width = 0;

  bool operator==(const Size&) const = default;
};

/// A resampling filter. Each but `nearest` is antialiased, and gives Pillow's pixels.
enum class Filter : std::uint8_t { nearest, bilinear, bicubic, lanczos };

enum class Padding : std::uint8_t { constant, edge, reflect, symmetric };

/// Resizes an image. Set `size`, or keep the aspect ratio by setting `shorter`, `longest` or both.
struct Resize {
  Size size = {};
  int shorter = 0;
  int longest = 0;
  Filter filter = Filter::bilinear;
};

/// Crops the centre of an image. A smaller image is padded with black.
struct CenterCrop {
  Size size;
};

struct RandomCrop {
  Size size;
  std::array<int, 4> padding = {};  ///< The pixels to add at the left, top, right and bottom.
  bool pad_if_needed = false;
  std::array<std::uint8_t, 3> fill = {};
  Padding padding_mode = Padding::constant;
};

struct RandomResizedCrop {
  Size size;
  std::array<double, 2> scale = {0.08, 1};
  std::array<double, 2> ratio = {3.0 / 4, 4.0 / 3};
  Filter filter = Filter::bilinear;
};

struct RandomHorizontalFlip {
  double p = 0.5;
};

struct RandomVerticalFlip {
  double p = 0.5;
};

using Transform = std::variant<Resize, CenterCrop, RandomCrop, RandomResizedCrop,
                               RandomHorizontalFlip, RandomVerticalFlip>;

/// Throws std::invalid_argument if the transform's parameters suit no image.
void validate(const Transform& transform);

bool is_random(const Transform& transform);

}  // namespace autotrainer::image
#pragma GCC visibility pop
