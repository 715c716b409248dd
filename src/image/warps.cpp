// Works out the matrices of rotations, shears and changes of perspective.

#include "image/warps.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <stdexcept>
#include <utility>

namespace autotrainer::image {
namespace {

using Point = std::array<double, 2>;

double radians(double degrees) { return degrees * (std::numbers::pi / 180); }

Point middle_of(Size size) { return {size.width / 2.0, size.height / 2.0}; }

Point mapped_by(const std::array<double, 8>& matrix, double x, double y) {
  return {(matrix[0] * x) + (matrix[1] * y) + matrix[2],
          (matrix[3] * x) + (matrix[4] * y) + matrix[5]};
}

/// Sets the matrix's offsets, so that the output's point `to` comes from the input's `from`.
void anchor(std::array<double, 8>& matrix, const Point& to, const Point& from) {
  const auto [x, y] = mapped_by(matrix, -to[0], -to[1]);
  matrix[2] = x + from[0];
  matrix[5] = y + from[1];
}

/// Returns the size of the smallest image that holds the rotated one.
Size size_with_corners(const Warp& warp, bool is_quarter_turn) {
  const auto [height, width] = warp.size;
  if (is_quarter_turn) {
    return {.height = width, .width = height};
  }
  const std::array corners = {mapped_by(warp.matrix, 0, 0), mapped_by(warp.matrix, width, 0),
                              mapped_by(warp.matrix, width, height),
                              mapped_by(warp.matrix, 0, height)};
  const auto extent = [&](int axis) {
    const auto [least, most] = std::ranges::minmax(corners, {}, [&](auto& p) { return p[axis]; });
    return static_cast<int>(std::ceil(most[axis]) - std::floor(least[axis]));
  };
  return {.height = extent(1), .width = extent(0)};
}

/// Solves eight linear equations by Gauss and Jordan's method. Each row ends with its right side.
std::optional<std::array<double, 8>> solve(std::array<std::array<double, 9>, 8> rows) {
  for (int column = 0; column < 8; ++column) {
    const auto weight = [&](const auto& row) { return std::abs(row[column]); };
    std::swap(rows[column],
              *std::ranges::max_element(rows.begin() + column, rows.end(), {}, weight));
    const auto pivot = rows[column];
    if (weight(pivot) < 1e-9) {
      return {};
    }
    for (int other = 0; other < 8; ++other) {
      const double factor = other == column ? 0 : rows[other][column] / pivot[column];
      for (int i = 0; i < 9; ++i) {
        rows[other][i] -= factor * pivot[i];
      }
    }
  }
  std::array<double, 8> solution{};
  for (int i = 0; i < 8; ++i) {
    solution[i] = static_cast<float>(rows[i][8] / rows[i][i]);  // torchvision keeps floats.
  }
  return solution;
}

/// Returns no matrix if three of the corners fall in a line.
std::optional<std::array<double, 8>> draw_perspective(double distortion, Size size, Dice& dice) {
  const auto moved = [&](bool is_far, int length) -> double {
    const int half = length / 2;
    const auto most = static_cast<int>(distortion * half);
    return dice.up_to(most) + (is_far ? length - 1 - most : 0);
  };
  std::array<std::array<double, 9>, 8> equations{};
  for (std::size_t corner = 0; corner < 4; ++corner) {  // They go clockwise from the top left.
    const bool is_right = corner == 1 || corner == 2;
    const bool is_low = corner >= 2;
    const double x = moved(is_right, size.width);
    const double y = moved(is_low, size.height);
    const double from_x = is_right ? size.width - 1 : 0;
    const double from_y = is_low ? size.height - 1 : 0;
    equations[2 * corner] = {x, y, 1, 0, 0, 0, -from_x * x, -from_x * y, from_x};
    equations[(2 * corner) + 1] = {0, 0, 0, x, y, 1, -from_y * x, -from_y * y, from_y};
  }
  return solve(equations);
}

}  // namespace

Warp warp_of(const Affine& given, Size size) {
  Warp warp{.size = size, .sampling = given.sampling};
  std::ranges::copy(given.matrix, warp.matrix.begin());
  return warp;
}

Warp warp_of(const Motion& motion, const Sampling& sampling, Size size) {
  const double angle = radians(motion.angle);
  const double slope = std::tan(radians(motion.shear[0]));
  const double tilt = radians(motion.shear[1]);
  // The forward map is (a b; c d), with a determinant of 1 before it is scaled.
  const double a = std::cos(angle - tilt) / std::cos(tilt);
  const double c = std::sin(angle - tilt) / std::cos(tilt);
  const double b = (-a * slope) - std::sin(angle);
  const double d = (-c * slope) + std::cos(angle);
  const double scale = motion.scale;
  Warp warp{.matrix = {d / scale, -b / scale, 0, -c / scale, a / scale, 0, 0, 0},
            .size = size,
            .sampling = sampling};
  const auto [x, y] = motion.center;
  anchor(warp.matrix, {x + motion.shift[0], y + motion.shift[1]}, motion.center);
  return warp;
}

Warp rotation_by(double degrees, const RandomRotation& given, Size size) {
  const double turned = degrees - (360 * std::floor(degrees / 360));
  // Rounding makes the sine and cosine of a right angle exact.
  const auto tidy = [](double value) { return std::nearbyint(value * 1e15) / 1e15; };
  const double cosine = tidy(std::cos(radians(turned)));
  const double sine = tidy(std::sin(radians(turned)));
  Warp warp{.matrix = {cosine, -sine, 0, sine, cosine, 0, 0, 0},
            .size = size,
            .sampling = given.sampling};
  const auto center = given.center.value_or(middle_of(size));
  anchor(warp.matrix, center, center);
  if (given.expand) {
    warp.size = size_with_corners(warp, cosine == 0);
    const auto [x, y] = mapped_by(warp.matrix, (size.width - warp.size.width) / 2.0,
                                  (size.height - warp.size.height) / 2.0);
    warp.matrix[2] = x;
    warp.matrix[5] = y;
  }
  return warp;
}

Warp draw_warp(const RandomAffine& given, Size size, Dice& dice) {
  const auto draw = [&](const std::optional<Range>& range, double otherwise) -> double {
    return range ? dice.between((*range)[0], (*range)[1]) : otherwise;
  };
  Motion motion{.center = given.center.value_or(middle_of(size)), .angle = draw(given.degrees, 0)};
  for (int axis = 0; given.translate && axis < 2; ++axis) {
    const double most = (*given.translate)[axis] * (axis == 0 ? size.width : size.height);
    motion.shift[axis] = std::nearbyint(dice.between(-most, most));
  }
  motion.scale = draw(given.scale, 1);
  motion.shear = {draw(given.shear_x, 0), draw(given.shear_y, 0)};
  return warp_of(motion, given.sampling, size);
}

Warp draw_warp(const RandomPerspective& given, Size size, Dice& dice) {
  for (int tries = dice.may_draw_again() ? 100 : 1; tries > 0; --tries) {
    if (const auto matrix = draw_perspective(given.distortion_scale, size, dice)) {
      return {.matrix = *matrix, .size = size, .sampling = given.sampling};
    }
  }
  throw std::runtime_error("it is too small for RandomPerspective. Lower the distortion_scale");
}

}  // namespace autotrainer::image
