#pragma once

// Tells what type of image each transform takes and gives, whatever its random parameters.

#include <cstdint>
#include <vector>

#include "autotrainer/image/options.h"

#pragma GCC visibility push(default)
namespace autotrainer::image {

/// How an image is held, which decides how a transform rounds.
enum class Kind : std::uint8_t { pillow, bytes, floats };

struct Form {
  Kind kind = Kind::pillow;
  int channels = 3;

  bool operator==(const Form&) const = default;
};

/// Returns the form of the transform's output. Throws std::invalid_argument if it does not apply to
/// images of that form.
Form form_after(const Transform& transform, Form form);

/// Returns the options' transforms for decoded images with that many channels, followed by those
/// that their `values`, `mean` and `std` stand for.
std::vector<Transform> transforms_to_tensor(const Options& options, int channels);

}  // namespace autotrainer::image
#pragma GCC visibility pop
