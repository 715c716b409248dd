#pragma once

// Declares the step that applies crops, pads, flips and resizes to decoded pixels.

#include <vector>

#include "image/geometry.h"
#include "image/resample.h"

namespace autotrainer::image {

/// Applies a geometry to an image. It works backwards from the output, so that only the pixels that
/// reach the output are decoded and computed.
class Rendering {
 public:
  /// The geometry must outlive this.
  explicit Rendering(const Geometry& geometry);

  Size size() const { return geometry_.stages.back().mapped(); }
  /// Returns the window of the source image that must be decoded.
  Window needed() const { return needed_; }

  /// Returns the transformed image. `source` must cover at least `needed()`.
  Picture apply(Picture source, Scratch& scratch) const;

 private:
  struct Resizing {
    Taps rows;
    Taps columns;
  };

  Picture remap(const Picture& input, const Stage& stage, const Window& wanted,
                Scratch& scratch) const;

  const Geometry& geometry_;
  std::vector<Resizing> resizings_;  ///< One entry for each resize, from the last to the first.
  Window needed_;
};

}  // namespace autotrainer::image
