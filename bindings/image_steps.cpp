// Lets Python make each of the native image transforms.

#include "image_steps.h"

#include "base/errors.h"
#include "module.h"

namespace autotrainer::bindings {
namespace {

using Pair = std::array<int, 2>;
using Point = std::optional<std::array<double, 2>>;
using Name = std::string_view;
using Numbers = std::vector<double>;
using Makers = py::class_<ImageStep>;
using image::Colour;
using image::Range;
using image::Sampling;

constexpr std::array<Name, 3> kKindNames = {"pillow", "bytes", "floats"};

template <typename Enum>
Enum named(Name what, Name name, std::initializer_list<Name> names) {
  return static_cast<Enum>(choose(what, name, names));
}

image::Size size_of(const Pair& pair) { return {.height = pair[0], .width = pair[1]}; }

image::Filter filter_named(Name name) {
  return named<image::Filter>("interpolation", name, {"nearest", "bilinear", "bicubic", "lanczos"});
}

image::Padding padding_named(Name name) {
  return named<image::Padding>("padding_mode", name, {"constant", "edge", "reflect", "symmetric"});
}

image::Adjustment adjustment_named(Name name) {
  return named<image::Adjustment>(
      "adjustment", name,
      {"brightness", "contrast", "saturation", "sharpness", "hue", "posterize", "solarize",
       "solarize_add", "invert", "autocontrast", "equalize"});
}

using NamedPolicy = std::vector<std::array<std::tuple<std::string, double, std::optional<int>>, 2>>;

image::Policy policy_of(const NamedPolicy& pairs) {
  image::Policy policy(pairs.size());
  for (std::size_t i = 0; i < 2 * pairs.size(); ++i) {
    const auto& [name, p, magnitude] = pairs[i / 2][i % 2];
    const auto kind =
        named<image::Augmentation>("operation", name,
                                   {"identity", "shearx", "sheary", "translatex", "translatey",
                                    "rotate", "brightness", "color", "contrast", "sharpness",
                                    "posterize", "solarize", "autocontrast", "equalize", "invert"});
    require(
        magnitude || kind == image::Augmentation::identity || kind > image::Augmentation::solarize,
        "A step of the policy has no magnitude.");
    policy[i / 2][i % 2] = {.kind = kind, .p = p, .magnitude = magnitude.value_or(0)};
  }
  return policy;
}

std::vector<std::vector<image::Transform>> lists_of(const std::vector<ImageSteps>& lists) {
  std::vector<std::vector<image::Transform>> transforms;
  std::ranges::transform(lists, std::back_inserter(transforms), transforms_of);
  return transforms;
}

/// Adds a maker whose arguments are the transform's members, in their order.
template <typename Transform, typename... Members>
void def_plain(Makers& makers, const char* name) {
  makers.def_static(name,
                    [](const Members&... members) { return ImageStep(Transform{members...}); });
}

void bind_geometry(Makers& makers) {
  using Margins = std::array<int, 4>;
  makers
      .def_static("resize",
                  [](const Pair& size, int shorter, int longest, Name filter) {
                    return ImageStep(image::Resize{.size = size_of(size),
                                                   .shorter = shorter,
                                                   .longest = longest,
                                                   .filter = filter_named(filter)});
                  })
      .def_static(
          "center_crop",
          [](const Pair& size) { return ImageStep(image::CenterCrop{.size = size_of(size)}); })
      .def_static("crop",
                  [](int top, int left, const Pair& size) {
                    return ImageStep(image::Crop{.top = top, .left = left, .size = size_of(size)});
                  })
      .def_static("pad",
                  [](const Margins& padding, const Colour& fill, Name mode) {
                    return ImageStep(image::Pad{
                        .padding = padding, .fill = fill, .padding_mode = padding_named(mode)});
                  })
      .def_static("random_crop",
                  [](const Pair& size, const Margins& padding, bool pad_if_needed,
                     const Colour& fill, Name mode) {
                    return ImageStep(image::RandomCrop{.size = size_of(size),
                                                       .padding = padding,
                                                       .pad_if_needed = pad_if_needed,
                                                       .fill = fill,
                                                       .padding_mode = padding_named(mode)});
                  })
      .def_static("random_resized_crop", [](const Pair& size, const Range& scale,
                                            const Range& ratio, Name filter) {
        return ImageStep(image::RandomResizedCrop{
            .size = size_of(size), .scale = scale, .ratio = ratio, .filter = filter_named(filter)});
      });
  def_plain<image::RandomHorizontalFlip, double>(makers, "horizontal_flip");
  def_plain<image::RandomVerticalFlip, double>(makers, "vertical_flip");
}

void bind_warps(Makers& makers) {
  using Maybe = std::optional<Range>;
  def_plain<image::Affine, std::array<double, 6>, Sampling>(makers, "affine");
  def_plain<image::RandomRotation, Range, bool, Point, Sampling>(makers, "random_rotation");
  def_plain<image::RandomAffine, Range, Point, Maybe, Maybe, Maybe, Point, Sampling>(
      makers, "random_affine");
  def_plain<image::RandomPerspective, double, double, Sampling>(makers, "random_perspective");
  def_plain<image::RandAugment, int, int, int, Sampling>(makers, "rand_augment");
  def_plain<image::TrivialAugmentWide, int, Sampling>(makers, "trivial_augment");
  makers.def_static("auto_augment", [](const NamedPolicy& policy, const Sampling& sampling) {
    return ImageStep(image::AutoAugment{.policy = policy_of(policy), .sampling = sampling});
  });
}

void bind_colours(Makers& makers) {
  using Maybe = std::optional<Range>;
  def_plain<image::ColorJitter, Maybe, Maybe, Maybe, Maybe>(makers, "color_jitter");
  def_plain<image::Grayscale, int>(makers, "grayscale");
  def_plain<image::RandomGrayscale, double>(makers, "random_grayscale");
  def_plain<image::Normalize, Numbers, Numbers>(makers, "normalize");
  def_plain<image::ToImage>(makers, "to_image");
  makers
      .def_static(
          "adjust",
          [](Name kind, double amount) {
            return ImageStep(image::Adjust{.kind = adjustment_named(kind), .amount = amount});
          })
      .def_static(
          "gaussian_blur",
          [](const Pair& size, const Range& sigma) {
            return ImageStep(image::GaussianBlur{.kernel_size = size_of(size), .sigma = sigma});
          })
      .def_static("to_tensor", [](Name values) {
        return ImageStep(image::ToTensor{
            .values = named<image::Values>("values", values, {"unit", "levels", "bytes"})});
      });
  def_plain<image::RandomErasing, double, Range, Range, Numbers, bool>(makers, "random_erasing");
}

void bind_containers(Makers& makers) {
  makers
      .def_static(
          "random_apply",
          [](const ImageSteps& steps, double p) {
            return ImageStep(image::RandomApply{.transforms = transforms_of(steps), .p = p});
          })
      .def_static(
          "random_choice",
          [](const std::vector<ImageSteps>& choices, const Numbers& weights) {
            return ImageStep(image::RandomChoice{.choices = lists_of(choices), .weights = weights});
          })
      .def_static("random_order", [](const std::vector<ImageSteps>& parts) {
        return ImageStep(image::RandomOrder{.parts = lists_of(parts)});
      });
}

}  // namespace

std::vector<image::Transform> transforms_of(const ImageSteps& steps) {
  std::vector<image::Transform> transforms;
  transforms.reserve(steps.size());
  for (const auto* step : steps) {
    transforms.push_back(step->transform);
  }
  return transforms;
}

image::Form form_named(Name kind, int channels) {
  require(channels == 1 || channels == 3, "An image has 1 or 3 channels.");
  return {.kind = static_cast<image::Kind>(choose("kind", kind, kKindNames)), .channels = channels};
}

void bind_image_steps(py::module_& module) {
  py::class_<Sampling>(module, "Sampling")
      .def(py::init([](Name filter, std::optional<Colour> fill) {
        return Sampling{.filter = filter_named(filter), .fill = fill};
      }));
  Makers makers(module, "ImageStep");
  makers.def_readwrite("is_v2", &ImageStep::is_v2)
      .def("is_random", [](const ImageStep& step) { return image::is_random(step.transform); })
      .def("form_after", [](const ImageStep& step, Name kind, int channels) {
        const auto form = image::form_after(step.transform, form_named(kind, channels));
        return std::pair(kKindNames.at(static_cast<std::size_t>(form.kind)), form.channels);
      });
  bind_geometry(makers);
  bind_warps(makers);
  bind_colours(makers);
  bind_containers(makers);
}

}  // namespace autotrainer::bindings
