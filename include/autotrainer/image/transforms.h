#pragma once

// torchvision's geometric transforms, with its defaults and its distributions.

#include <array>
#include <cstdint>
#include <variant>

namespace autotrainer::image {

struct Size {
  int height = 0;
  int width = 0;

  bool operator==(const Size&) const = default;
};

/// Each but `nearest` is antialiased, and gives Pillow's pixels.
enum class Filter : std::uint8_t { nearest, bilinear, bicubic, lanczos };

enum class Padding : std::uint8_t { constant, edge, reflect, symmetric };

/// Give `size`; or keep the aspect ratio with `shorter`, `longest` or both.
struct Resize {
  Size size = {};
  int shorter = 0;
  int longest = 0;
  Filter filter = Filter::bilinear;
};

/// A smaller image is padded with black.
struct CenterCrop {
  Size size;
};

struct RandomCrop {
  Size size;
  std::array<int, 4> padding = {};  ///< Left, top, right, bottom.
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

/// Throws std::invalid_argument if it could transform no image.
void validate(const Transform& transform);

bool is_random(const Transform& transform);

}  // namespace autotrainer::image
