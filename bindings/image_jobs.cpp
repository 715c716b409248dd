// Lets Python plan single images with the very random numbers that torchvision would draw, and
// carry the plans out without the GIL.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/multinomial.h>
#include <ATen/ops/tensor.h>

#include <cmath>
#include <mutex>
#include <numeric>

#include "base/errors.h"
#include "image/image_job.h"
#include "image_steps.h"
#include "tensors.h"

namespace autotrainer::bindings {
namespace {

/// Draws from torch's default generator, and from Python's where torchvision's first version does.
class TorchDice final : public image::Dice {
 public:
  float between(double least, double most) override {
    const auto from = static_cast<float>(least);
    const float fraction = static_cast<float>(bits() & 0xFFFFFF) * 0x1p-24F;
    const float value = std::fma(fraction, static_cast<float>(most) - from, from);
    return value == static_cast<float>(most) ? from : value;
  }

  int up_to(int most) override { return static_cast<int>(bits() % (most + 1U)); }

  void fill_with_normal(std::span<float> values) override {
    if (!values.empty()) {
      at::from_blob(values.data(), {std::ssize(values)}, at::kFloat).normal_();
    }
  }

  int choice(int count, std::span<const double> weights) override {
    const std::vector given(weights.begin(), weights.end());
    if (is_v2) {
      return at::multinomial(at::tensor(given).to(at::kFloat), 1).item<int>();
    }
    const py::list chosen = py::module_::import("random").attr("choices")(
        numbers_below(count), given.empty() ? py::none() : py::cast(given));
    return chosen[0].cast<int>();
  }

  std::vector<int> order(int count) override {
    if (is_v2) {
      return permutation(count);
    }
    const auto numbers = numbers_below(count);
    py::module_::import("random").attr("shuffle")(numbers);
    return numbers.cast<std::vector<int>>();
  }

  /// Puts torch's generator back to where it was before the first draw.
  void rewind() {
    if (start_) {
      const std::scoped_lock lock(generator_->mutex_);
      generator_->set_engine(*start_);
    }
  }

 private:
  static py::object numbers_below(int count) {
    std::vector<int> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    return py::cast(numbers);
  }

  std::uint32_t bits() {
    const std::scoped_lock lock(generator_->mutex_);
    if (!start_) {
      start_ = generator_->engine();
    }
    return generator_->random();
  }

  at::CPUGeneratorImpl* generator_ =
      at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  std::optional<at::mt19937> start_;
};

/// Where an image's pixels are, with whatever keeps them there.
struct ImageSource {
  image::Source source;
  py::object owner;
  std::unique_ptr<image::IntactFile> file = {};
};

image::Content content_of(const py::bytes& bytes) {
  const auto view = static_cast<std::string_view>(bytes);
  return {reinterpret_cast<const std::uint8_t*>(view.data()), view.size()};
}

std::optional<ImageSource> source_in_file(const py::bytes& bytes, int height, int width,
                                          std::shared_ptr<image::SampleCache> cache) {
  const auto content = content_of(bytes);
  std::unique_ptr<image::IntactFile> file;
  try {
    const py::gil_scoped_release unlocked;
    file = std::make_unique<image::IntactFile>(
        content, image::Size{.height = height, .width = width}, std::move(cache));
  } catch (const image::Undecodable&) {
    return {};
  }
  return ImageSource{.source = file->source(), .owner = bytes, .file = std::move(file)};
}

ImageSource source_in_bytes(const py::bytes& bytes, int height, int width) {
  const auto content = content_of(bytes);
  const auto step =
      std::ssize(content) / std::max<std::ptrdiff_t>(1, std::ptrdiff_t{height} * width);
  require(step == 1 || step == 3 || step == 4, "A pixel has 1, 3 or 4 bytes.");
  const image::Size size{.height = height, .width = width};
  const image::Array array{.data = content.data(),
                           .size = size,
                           .channels = step == 1 ? 1 : 3,
                           .row_stride = step * width,
                           .column_stride = step,
                           .channel_stride = 1};
  return {.source = {.pixels = array, .size = size}, .owner = bytes};
}

ImageSource source_in_tensor(const at::Tensor& given) {
  const auto tensor = given.is_floating_point() ? given.contiguous() : given;
  const image::Size size{.height = static_cast<int>(tensor.size(1)),
                         .width = static_cast<int>(tensor.size(2))};
  if (tensor.is_floating_point()) {
    return {.source = {.pixels = tensor.const_data_ptr<float>(), .size = size},
            .owner = py::cast(tensor)};
  }
  const image::Array array{.data = tensor.const_data_ptr<std::uint8_t>(),
                           .size = size,
                           .channels = static_cast<int>(tensor.size(0)),
                           .row_stride = tensor.stride(1),
                           .column_stride = tensor.stride(2),
                           .channel_stride = tensor.stride(0)};
  return {.source = {.pixels = array, .size = size}, .owner = py::cast(tensor)};
}

class ImagePlanner {
 public:
  ImagePlanner(int height, int width, std::string_view kind, int channels, std::int64_t limit)
      : planner_({.height = height, .width = width}, form_named(kind, channels), limit) {}

  void add(const ImageSteps& steps) {
    for (const auto* step : steps) {
      dice_.is_v2 = step->is_v2;
      planner_.add({&step->transform, 1}, dice_);
    }
  }

  // The next three add steps whose parameters the caller has drawn.

  void add_drawn(const ImageStep& step) {
    planner_.end_fixed_part();
    add({&step});
  }

  void add_rotation(double degrees, const image::Sampling& sampling) {
    const image::RandomRotation rotation{.degrees = {degrees, degrees}, .sampling = sampling};
    image::validate(rotation);
    planner_.add(image::rotation_by(degrees, rotation, planner_.size()));
  }

  void overwrite(int top, int left, const std::array<int, 2>& size, const at::Tensor& values) {
    const auto dense = values.contiguous();
    const std::span floats(dense.const_data_ptr<float>(), dense.numel());
    planner_.overwrite({.top = top, .left = left, .size = {.height = size[0], .width = size[1]}},
                       {floats.begin(), floats.end()});
  }

  std::pair<int, int> size() const { return {planner_.size().height, planner_.size().width}; }
  void rewind() { dice_.rewind(); }
  image::Plan finish() { return std::move(planner_).finish(); }

 private:
  image::Planner planner_;
  TorchDice dice_;
};

using Order = std::tuple<const image::Plan*, const ImageSource*>;

/// Carries out the plans, each into its own tensor, or all into the rows of a single one. Returns
/// the positions of those whose files did not decode after all.
std::vector<std::size_t> render(const std::vector<Order>& orders,
                                const std::vector<at::Tensor>& outputs, int helpers) {
  std::vector<image::Job> jobs;
  for (std::size_t i = 0; i < orders.size(); ++i) {
    const auto& [plan, source] = orders[i];
    const auto& output = outputs.at(outputs.size() == 1 ? 0 : i);
    const auto offset = outputs.size() == 1 ? i * plan->bytes() : 0;
    require(output.is_contiguous() && output.nbytes() >= offset + plan->bytes(), "No room.");
    jobs.push_back({.plan = plan,
                    .source = source->source,
                    .out = static_cast<std::byte*>(output.mutable_data_ptr()) + offset});
  }
  const py::gil_scoped_release unlocked;
  image::run(jobs, helpers);
  std::vector<std::size_t> failed;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    try {
      if (jobs[i].error) {
        std::rethrow_exception(jobs[i].error);
      }
    } catch (const image::Undecodable&) {
      failed.push_back(i);
    }
  }
  return failed;
}

/// Makes native code that reads a stand-in's memory raise an error, where it would crash.
void forbid_reading(const at::Tensor& stand_in) {
  stand_in.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "autotrainer has not computed this image yet. Call .contiguous() on it before its memory is "
      "read directly.");
}

/// Gives a tensor that has stood in for an image the memory of that image.
void take_over(const at::Tensor& stand_in, const at::Tensor& image) {
  auto* tensor = stand_in.unsafeGetTensorImpl();
  tensor->set_python_dispatch(false);
  tensor->set_storage_keep_dtype(image.storage());
}

}  // namespace

void bind_image_jobs(py::module_& module) {
  py::class_<ImageSource>(module, "ImageSource")
      .def_static("in_file", source_in_file)
      .def_static("in_bytes", source_in_bytes)
      .def_static("in_tensor", source_in_tensor)
      .def_property_readonly("is_decoded", [](const ImageSource& source) {
        return !source.file || source.file->is_decoded();
      });
  py::class_<image::Plan>(module, "ImagePlan")
      .def("narrow_input",
           [](image::Plan& plan, int height, int width) {
             const auto [rows, columns] =
                 image::narrow_input(plan, {.height = height, .width = width});
             return std::tuple(columns.begin, rows.begin, columns.end, rows.end);
           })
      .def_property_readonly("shape", [](const image::Plan& plan) {
        return std::tuple(plan.output.channels, plan.size.height, plan.size.width);
      });
  py::class_<ImagePlanner>(module, "ImagePlanner")
      .def(py::init<int, int, std::string_view, int, std::int64_t>())
      .def("add", &ImagePlanner::add)
      .def("add_drawn", &ImagePlanner::add_drawn)
      .def("add_rotation", &ImagePlanner::add_rotation)
      .def("overwrite", &ImagePlanner::overwrite)
      .def("size", &ImagePlanner::size)
      .def("rewind", &ImagePlanner::rewind)
      .def("finish", &ImagePlanner::finish);
  module.def("follow_older_pillow", image::follow_older_pillow);
  module.def("render", render);
  module.def("forbid_reading", forbid_reading);
  module.def("take_over", take_over);
}

}  // namespace autotrainer::bindings
