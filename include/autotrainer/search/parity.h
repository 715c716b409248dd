#pragma once

#include <string>
#include <vector>

#include "autotrainer/plan/candidates.h"

namespace autotrainer {

/// A gradient folded into a few sums. The fold is linear and covers every element, so distances
/// between sketches follow those between gradients, and no second set of gradients is kept.
struct GradientSketch {
  std::string parameter;
  std::vector<double> sums;  ///< Empty when the parameter got no gradient.
};

/// The outcome of one forward and backward pass.
struct Fingerprint {
  double loss = 0;
  std::vector<GradientSketch> gradients = {};
  bool drew_random_numbers = false;

  bool finite() const;
};

/// Relative errors against a reference.
struct Deviation {
  double loss = 0;
  double gradient = 0;       ///< Of the parameter that is furthest off.
  double gradient_norm = 0;  ///< Of all gradients' joint length.
  std::string parameter = {};
};

Deviation deviation(const Fingerprint& candidate, const Fingerprint& reference);

struct Tolerance {
  double rounding;  ///< The relative error that this precision makes in a number.
  double loss;
  double gradient;

  bool accepts(const Deviation& deviation) const;

  /// A deep net with batch norm can turn one rounding into gradients that differ by half. So the
  /// bounds grow to a multiple of the `sensitivity` that rounding the weights alone causes.
  Tolerance widened_by(const Deviation& sensitivity) const;

  std::string explain(const Deviation& deviation) const;
};

Tolerance tolerance_of(const Settings& settings, const SearchSpace& space);

}  // namespace autotrainer
