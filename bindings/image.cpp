// Exposes the native image pipeline to Python: its transforms, options and queue of batches.

#include "base/errors.h"
#include "data/image_queue.h"
#include "tensors.h"

namespace autotrainer::bindings {
namespace {

using Pair = std::array<int, 2>;

image::Size size_of(const Pair& pair) { return {.height = pair[0], .width = pair[1]}; }

image::Filter filter_named(std::string_view name) {
  constexpr std::array<std::string_view, 4> kNames = {"nearest", "bilinear", "bicubic", "lanczos"};
  return static_cast<image::Filter>(choose("interpolation", name, kNames));
}

image::Padding padding_named(std::string_view name) {
  constexpr std::array<std::string_view, 4> kNames = {"constant", "edge", "reflect", "symmetric"};
  return static_cast<image::Padding>(choose("padding_mode", name, kNames));
}

image::Values values_named(std::string_view name) {
  constexpr std::array<std::string_view, 3> kNames = {"unit", "levels", "bytes"};
  return static_cast<image::Values>(choose("values", name, kNames));
}

/// Wraps a transform so that Python sees one opaque object. pybind11 would unpack a bare variant.
struct Step {
  explicit Step(const image::Transform& given) : transform(given) { image::validate(transform); }

  image::Transform transform;
};

void bind_transforms(py::module_& module) {
  using Range = std::array<double, 2>;
  py::class_<Step>(module, "ImageTransform")
      .def_static("resize",
                  [](const Pair& size, int shorter, int longest, std::string_view filter) {
                    return Step(image::Resize{.size = size_of(size),
                                              .shorter = shorter,
                                              .longest = longest,
                                              .filter = filter_named(filter)});
                  })
      .def_static("center_crop",
                  [](const Pair& size) { return Step(image::CenterCrop{.size = size_of(size)}); })
      .def_static("random_crop",
                  [](const Pair& size, const std::array<int, 4>& padding, bool pad_if_needed,
                     const std::array<std::uint8_t, 3>& fill, std::string_view mode) {
                    return Step(image::RandomCrop{.size = size_of(size),
                                                  .padding = padding,
                                                  .pad_if_needed = pad_if_needed,
                                                  .fill = fill,
                                                  .padding_mode = padding_named(mode)});
                  })
      .def_static(
          "random_resized_crop",
          [](const Pair& size, const Range& scale, const Range& ratio, std::string_view filter) {
            return Step(image::RandomResizedCrop{.size = size_of(size),
                                                 .scale = scale,
                                                 .ratio = ratio,
                                                 .filter = filter_named(filter)});
          })
      .def_static("horizontal_flip",
                  [](double p) { return Step(image::RandomHorizontalFlip{.p = p}); })
      .def_static("vertical_flip",
                  [](double p) { return Step(image::RandomVerticalFlip{.p = p}); });
}

using Decoder = std::function<py::tuple(py::bytes)>;

/// Adapts a Python decoder for C++. The Python function takes a path and returns (height, width,
/// bytes).
auto adapted(const Decoder& decoder) {
  return [decoder](const std::filesystem::path& path) {
    const py::gil_scoped_acquire gil;
    const auto result = decoder(py::bytes(path.native()));
    const auto rgb = result[2].cast<std::string_view>();
    return image::Decoded{.size = {.height = result[0].cast<int>(), .width = result[1].cast<int>()},
                          .rgb = {rgb.begin(), rgb.end()}};
  };
}

image::Options make_options(const std::vector<Step>& steps, std::string_view values,
                            std::vector<double> mean, std::vector<double> spread,
                            std::int64_t pixel_limit, const Decoder& decoder) {
  image::Options options{.values = values_named(values),
                         .mean = std::move(mean),
                         .std = std::move(spread),
                         .pixel_limit = pixel_limit,
                         .decoder = adapted(decoder)};
  for (const auto& step : steps) {
    options.transforms.push_back(step.transform);
  }
  return options;
}

/// Takes the next batch with the GIL released. Errors are decoded here, since they may quote a path
/// that is not UTF-8, and pybind11 would then lose the whole message.
at::Tensor take(ImageQueue& queue) {
  try {
    const py::gil_scoped_release unlocked;
    return queue.take();
  } catch (const std::runtime_error& error) {
    const py::bytes message(error.what());
    py::set_error(PyExc_RuntimeError, message.attr("decode")("utf-8", "backslashreplace"));
    throw py::error_already_set();
  }
}

}  // namespace

void bind_image(py::module_& module) {
  using Pixels = std::optional<at::Tensor>;
  bind_transforms(module);
  py::class_<image::Options>(module, "ImageOptions")
      .def(py::init(&make_options))
      .def_readwrite("threads", &image::Options::threads);
  module.def("validate_images", [](const Pixels& pixels, const image::Options& options) {
    validate_images(pixels.value_or(at::Tensor()), options);
  });
  py::class_<ImageQueue>(module, "ImageQueue")
      .def(py::init([](const Pixels& pixels, const image::Options& options, std::uint64_t seed,
                       c10::Device bound_for) {
        return std::make_unique<ImageQueue>(pixels.value_or(at::Tensor()), options, seed,
                                            bound_for);
      }))
      .def("has_room", &ImageQueue::has_room)
      .def("submit", &ImageQueue::submit)
      .def("take", take);
}

}  // namespace autotrainer::bindings
