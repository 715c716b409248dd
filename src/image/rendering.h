#pragma once

#include <cstddef>
#include <vector>

#include "autotrainer/image/options.h"
#include "image/geometry.h"
#include "image/resample.h"

namespace autotrainer::image {

/// A geometry cut down, from its end backwards, to the pixels that reach the output.
class Rendering {
 public:
  explicit Rendering(Geometry geometry);

  Size size() const { return geometry_.stages.back().mapped(); }
  /// All that has to be decoded.
  Window needed() const { return needed_; }

  /// `source` covers at least `needed()`.
  Picture apply(Picture source, Scratch& scratch) const;

 private:
  struct Resizing {
    Taps rows;
    Taps columns;
  };

  Picture remap(const Picture& input, const Stage& stage, const Window& wanted,
                Scratch& scratch) const;

  Geometry geometry_;
  std::vector<Resizing> resizings_;  ///< The last stage's first.
  Window needed_;
};

/// Writes a plane for each channel, scaled and normalized as `options` say.
void write_planes(const Picture& picture, int channels, const Options& options, std::byte* out);

std::size_t bytes_of(Size size, int channels, Values values);

}  // namespace autotrainer::image
