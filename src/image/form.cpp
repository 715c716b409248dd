// Follows the type of an image through its transforms, and refuses those that do not apply to it.

#include "image/form.h"

#include <algorithm>
#include <string>

#include "base/errors.h"
#include "base/text.h"

namespace autotrainer::image {
namespace {

class FormFollower {
 public:
  explicit FormFollower(Form form) : form_(form) {}

  Form form() const { return form_; }

  void operator()(const CenterCrop& /*given*/) const {}
  void operator()(const Crop& /*given*/) const {}
  void operator()(const Pad& /*given*/) const {}
  void operator()(const RandomCrop& /*given*/) const {}
  void operator()(const RandomHorizontalFlip& /*given*/) const {}
  void operator()(const RandomVerticalFlip& /*given*/) const {}
  void operator()(const ColorJitter& /*given*/) const {}
  void operator()(const RandomGrayscale& /*given*/) const {}
  void operator()(const GaussianBlur& /*given*/) const {}
  void operator()(const Resize& given) const { check_resize(given.filter); }
  void operator()(const RandomResizedCrop& given) const { check_resize(given.filter); }
  void operator()(const Grayscale& given) { form_.channels = given.channels; }
  void operator()(const ToImage& /*given*/) { form_.kind = Kind::pillow; }
  void operator()(const RandomErasing& given) const {
    check_erasing(given.value, given.random_value);
  }
  void operator()(const RandomApply& given) const { check_kept(given.transforms); }
  void operator()(const RandomChoice& given) const { check_each_kept(given.choices); }
  void operator()(const RandomOrder& given) const { check_each_kept(given.parts); }

  template <typename Warping>
    requires requires(Warping given) { given.sampling; }
  void operator()(const Warping& given) const {
    require(form_.kind == Kind::pillow || given.sampling.filter != Filter::bicubic,
            "A tensor is not warped with the bicubic filter. Warp before ToTensor.");
  }

  void operator()(const Adjust& given) const {
    require(form_.kind == Kind::pillow || given.kind != Adjustment::solarize_add,
            "solarize_add does not apply to a tensor. Put it before ToTensor.");
  }

  void operator()(const ToTensor& given) {
    const auto kind = given.values == Values::bytes ? Kind::bytes : Kind::floats;
    require(form_.kind != Kind::floats || kind == Kind::floats,
            "Floats do not become a tensor of bytes. Ask for floats, or put ToImage first.");
    form_.kind = kind;
  }

  void operator()(const Normalize& given) const {
    require(form_.kind == Kind::floats,
            "Bytes cannot be normalized. Leave out mean and std, or ask for floats.");
    check_count("mean", given.mean);
    check_count("std", given.std);
  }

 private:
  void check_resize(Filter filter) const {
    require(
        form_.kind == Kind::pillow || filter == Filter::bilinear || filter == Filter::bicubic,
        "A tensor is resized only by the bilinear and bicubic filters. Resize before ToTensor.");
  }

  void check_count(const std::string& name, const std::vector<double>& values) const {
    require(values.size() == 1 || std::ssize(values) == form_.channels,
            name + " has " + count_of(std::ssize(values), "value") + " for images of " +
                count_of(form_.channels, "channel") + ". Give one, or one for each channel.");
  }

  void check_erasing(const std::vector<double>& values, bool is_noise) const {
    check_count("The erasing value", values);
    const auto is_byte = [](double value) { return value >= 0 && value <= 255; };
    require(form_.kind == Kind::floats || (!is_noise && std::ranges::all_of(values, is_byte)),
            "Bytes are erased only with values from 0 to 255. Put ToTensor first.");
  }

  void check_kept(const std::vector<Transform>& transforms) const {
    auto form = form_;
    for (const auto& transform : transforms) {
      form = form_after(transform, form);
    }
    require(form == form_,
            "A transform that applies by chance changes the channels or the type of values. Apply "
            "it to every image.");
  }

  void check_each_kept(const std::vector<std::vector<Transform>>& lists) const {
    for (const auto& transforms : lists) {
      check_kept(transforms);
    }
  }

  Form form_;
};

}  // namespace

Form form_after(const Transform& transform, Form form) {
  FormFollower follower(form);
  std::visit(follower, transform);
  return follower.form();
}

std::vector<Transform> transforms_to_tensor(const Options& options, int channels) {
  auto transforms = options.transforms;
  Form form{.channels = channels};
  for (const auto& transform : transforms) {
    form = form_after(transform, form);
  }
  if (form.kind == Kind::pillow) {
    transforms.emplace_back(ToTensor{.values = options.values});
  }
  if (options.mean != std::vector{0.0} || options.std != std::vector{1.0}) {
    transforms.emplace_back(Normalize{.mean = options.mean, .std = options.std});
  }
  return transforms;
}

}  // namespace autotrainer::image
