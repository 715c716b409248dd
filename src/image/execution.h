#pragma once

// Declares the step that decodes an image and carries out its plan.

#include <cstddef>
#include <cstdint>
#include <span>
#include <variant>

#include "image/decode.h"
#include "image/plan.h"
#include "image/sample_cache.h"

namespace autotrainer::image {

struct Source {
  /// The image as an array, as a file's content, or as planes of floats without gaps.
  std::variant<Array, Content, const float*> pixels;
  Size size = {};
  /// The cache for what comes of the plan's fixed part, and what identifies the image in it.
  const SampleCache* cache = nullptr;
  std::uint64_t key = 0;
};

/// Writes the plan's `bytes()` to `out`: planes for a tensor, and otherwise pixel after pixel. Only
/// the part of a file that reaches the output is decoded. Resets the scratch memory.
void execute(const Plan& plan, const Source& source, Scratch& scratch, std::byte* out);

}  // namespace autotrainer::image
