#pragma once

// Declares the image transforms, with torchvision's defaults and random distributions.

#include <array>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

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

enum class Values : std::uint8_t {
  unit,    ///< Floats from 0 to 1, as ToTensor gives.
  levels,  ///< Floats from 0 to 255.
  bytes
};

using Colour = std::array<std::uint8_t, 3>;
using Range = std::array<double, 2>;  ///< The least and the greatest value.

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

/// Crops a window that lies within the image.
struct Crop {
  int top = 0;
  int left = 0;
  Size size;
};

struct Pad {
  std::array<int, 4> padding = {};  ///< The pixels to add at the left, top, right and bottom.
  Colour fill = {};
  Padding padding_mode = Padding::constant;
};

struct RandomCrop {
  Size size;
  std::array<int, 4> padding = {};  ///< The pixels to add at the left, top, right and bottom.
  bool pad_if_needed = false;
  Colour fill = {};
  Padding padding_mode = Padding::constant;
};

struct RandomResizedCrop {
  Size size;
  Range scale = {0.08, 1};
  Range ratio = {3.0 / 4, 4.0 / 3};
  Filter filter = Filter::bilinear;
};

struct RandomHorizontalFlip {
  double p = 0.5;
};

struct RandomVerticalFlip {
  double p = 0.5;
};

/// How a rotation, a shear or another warp reads the image, and what it puts outside of it.
struct Sampling {
  Filter filter = Filter::nearest;  ///< Warps are not antialiased, and have no Lanczos filter.
  /// Without a fill the outside is black too, but a tensor's edge fades into it more slowly.
  std::optional<Colour> fill = Colour{};
};

/// Gives the output's point (x, y) the colour of the input's (ax + by + c, dx + ey + f).
struct Affine {
  std::array<double, 6> matrix = {1, 0, 0, 0, 1, 0};
  Sampling sampling = {};
};

struct RandomRotation {
  Range degrees = {};   ///< Counter-clockwise.
  bool expand = false;  ///< Whether the image grows to hold its corners.
  std::optional<std::array<double, 2>> center = {};
  Sampling sampling = {};
};

struct RandomAffine {
  Range degrees = {};  ///< Clockwise.
  /// The largest shift, as fractions of the width and the height.
  std::optional<std::array<double, 2>> translate = {};
  std::optional<Range> scale = {};
  std::optional<Range> shear_x = {};  ///< In degrees.
  std::optional<Range> shear_y = {};
  std::optional<std::array<double, 2>> center = {};
  Sampling sampling = {};
};

struct RandomPerspective {
  double distortion_scale = 0.5;
  double p = 0.5;
  Sampling sampling = {.filter = Filter::bilinear};
};

enum class Adjustment : std::uint8_t {
  brightness,  ///< This and the next three take a factor, where 1 changes nothing.
  contrast,
  saturation,
  sharpness,
  hue,           ///< It takes a fraction of a turn, from -0.5 to 0.5.
  posterize,     ///< It takes the number of bits to keep.
  solarize,      ///< It takes the level from which to invert.
  solarize_add,  ///< It takes what to add to the levels below 128.
  invert,
  autocontrast,
  equalize
};

/// Changes the colours by a fixed amount. Within RandomApply, it is torchvision's RandomSolarize,
/// RandomEqualize and their like.
struct Adjust {
  Adjustment kind = Adjustment::brightness;
  double amount = 1;
};

/// Applies the adjustments that have a range, in a random order.
struct ColorJitter {
  std::optional<Range> brightness = {};
  std::optional<Range> contrast = {};
  std::optional<Range> saturation = {};
  std::optional<Range> hue = {};
};

struct Grayscale {
  int channels = 1;
};

struct RandomGrayscale {
  double p = 0.1;
};

struct GaussianBlur {
  Size kernel_size;
  Range sigma = {0.1, 2};
};

struct RandAugment {
  int num_ops = 2;
  int magnitude = 9;
  int num_magnitude_bins = 31;
  Sampling sampling = {.fill = {}};
};

struct TrivialAugmentWide {
  int num_magnitude_bins = 31;
  Sampling sampling = {.fill = {}};
};

/// What RandAugment, TrivialAugmentWide and AutoAugment choose from, in torchvision's order.
enum class Augmentation : std::uint8_t {
  identity,
  shear_x,
  shear_y,
  translate_x,
  translate_y,
  rotate,
  brightness,
  color,
  contrast,
  sharpness,
  posterize,
  solarize,
  autocontrast,
  equalize,
  invert
};

struct PolicyStep {
  Augmentation kind = Augmentation::identity;
  double p = 1;
  int magnitude = 0;  ///< From 0 to 9.
};

using Policy = std::vector<std::array<PolicyStep, 2>>;

/// Return the policies that Cubuk et al. (2019) found for these data sets.
Policy imagenet_policy();
Policy cifar10_policy();
Policy svhn_policy();

/// Applies one of the policy's pairs of steps.
struct AutoAugment {
  Policy policy = imagenet_policy();
  Sampling sampling = {.fill = {}};
};

/// Makes a tensor of the image. The transforms that follow compute as torchvision does on tensors,
/// and those before it as Pillow does.
struct ToTensor {
  Values values = Values::unit;
};

/// Turns a tensor back into an image of bytes, as torchvision's ToPILImage does.
struct ToImage {};

/// Normalizes a tensor of floats, by one number or one for each channel.
struct Normalize {
  std::vector<double> mean = {0};
  std::vector<double> std = {1};
};

struct RandomErasing {
  double p = 0.5;
  Range scale = {0.02, 0.33};
  Range ratio = {0.3, 3.3};
  std::vector<double> value = {0};  ///< One number, or one for each channel.
  bool random_value = false;  ///< Whether each value is drawn from a normal distribution instead.
};

struct RandomApply;
struct RandomChoice;
struct RandomOrder;

using Transform =
    std::variant<Resize, CenterCrop, RandomCrop, RandomResizedCrop, RandomHorizontalFlip,
                 RandomVerticalFlip, Crop, Pad, Affine, RandomRotation, RandomAffine,
                 RandomPerspective, Adjust, ColorJitter, Grayscale, RandomGrayscale, GaussianBlur,
                 RandAugment, TrivialAugmentWide, AutoAugment, ToTensor, ToImage, Normalize,
                 RandomErasing, RandomApply, RandomChoice, RandomOrder>;

// What these three hold must keep the number of channels and the type of the values.

struct RandomApply {
  std::vector<Transform> transforms;
  double p = 0.5;
};

struct RandomChoice {
  std::vector<std::vector<Transform>> choices;
  std::vector<double> weights = {};  ///< Equal, if there are none.
};

struct RandomOrder {
  std::vector<std::vector<Transform>> parts;
};

/// Throws std::invalid_argument if the transform's parameters suit no image.
void validate(const Transform& transform);

bool is_random(const Transform& transform);

}  // namespace autotrainer::image
#pragma GCC visibility pop
