// Exposes the native image pipeline to Python: its options, its cache and its queue of batches.

#include "data/image_queue.h"
#include "image/decode.h"
#include "image/sample_cache.h"
#include "image_steps.h"
#include "tensors.h"

namespace autotrainer::bindings {
namespace {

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

image::Options make_options(const ImageSteps& steps, std::int64_t pixel_limit,
                            const Decoder& decoder) {
  return {
      .transforms = transforms_of(steps), .pixel_limit = pixel_limit, .decoder = adapted(decoder)};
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
  using Cache = std::shared_ptr<image::SampleCache>;
  py::class_<image::SampleCache, Cache>(module, "SampleCache")
      .def(py::init<std::filesystem::path, std::int64_t, bool>())
      .def_property_readonly("hits", &image::SampleCache::hits)
      .def_property_readonly("write_error", &image::SampleCache::write_error);
  module.def("decodes_webp", image::decodes_webp);
  module.def("spare_cores", spare_cores);
  py::class_<image::Options>(module, "ImageOptions")
      .def(py::init(&make_options))
      .def_readwrite("threads", &image::Options::threads);
  module.def("validate_images", [](const Pixels& pixels, const image::Options& options) {
    validate_images(pixels.value_or(at::Tensor()), options);
  });
  py::class_<ImageQueue>(module, "ImageQueue")
      .def(py::init([](const Pixels& pixels, const image::Options& options, std::uint64_t seed,
                       c10::Device bound_for, const Cache& cache) {
        return std::make_unique<ImageQueue>(pixels.value_or(at::Tensor()), options, seed, bound_for,
                                            cache);
      }))
      .def("has_room", &ImageQueue::has_room)
      .def("submit", &ImageQueue::submit)
      .def("take", take);
}

}  // namespace autotrainer::bindings
