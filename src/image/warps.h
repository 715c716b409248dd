#pragma once

// Works out the matrices of rotations, shears and changes of perspective.

#include <array>
#include <optional>

#include "autotrainer/image/transforms.h"
#include "image/dice.h"

#pragma GCC visibility push(default)
namespace autotrainer::image {

/// Gives the output's point (x, y) the colour of the input's (ax + by + c, dx + ey + f) divided by
/// (gx + hy + 1). A pixel's centre lies half a unit from its corner.
struct Warp {
  std::array<double, 8> matrix = {1, 0, 0, 0, 1, 0, 0, 0};
  Size size = {};  ///< That of the output.
  Sampling sampling = {};

  bool is_affine() const { return matrix[6] == 0 && matrix[7] == 0; }
};

/// A rotation, shear and scaling around a point, and then a shift. Angles are in degrees.
struct Motion {
  std::array<double, 2> center = {};
  double angle = 0;
  std::array<double, 2> shift = {};
  double scale = 1;
  std::array<double, 2> shear = {};
};

// In each of these, `size` is the input's.
Warp warp_of(const Affine& given, Size size);
Warp warp_of(const Motion& motion, const Sampling& sampling, Size size);
/// Returns the rotation by that angle, whatever the range of `given` is.
Warp rotation_by(double degrees, const RandomRotation& given, Size size);
Warp draw_warp(const RandomAffine& given, Size size, Dice& dice);
/// Returns a change of perspective, whatever the chance of `given` is.
Warp draw_warp(const RandomPerspective& given, Size size, Dice& dice);

}  // namespace autotrainer::image
#pragma GCC visibility pop
