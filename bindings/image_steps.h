#pragma once

// Declares the image transforms as Python holds them.

#include <string_view>
#include <utility>
#include <vector>

#include "image/form.h"

namespace autotrainer::bindings {

/// Wraps a transform so that Python sees one opaque object. pybind11 would unpack a bare variant.
struct ImageStep {
  explicit ImageStep(image::Transform given) : transform(std::move(given)) {
    image::validate(transform);
  }

  image::Transform transform;
  bool is_v2 = false;  ///< Whether it draws in the sequence of torchvision's second version.
};

using ImageSteps = std::vector<const ImageStep*>;

std::vector<image::Transform> transforms_of(const ImageSteps& steps);
image::Form form_named(std::string_view kind, int channels);

}  // namespace autotrainer::bindings
