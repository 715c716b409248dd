#pragma once

// Declares how a candidate's loss and gradients are compared with the baseline's, and the
// tolerances.

#include <string>
#include <vector>

#include "autotrainer/plan/candidates.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A gradient folded into a few sums. The fold is linear and covers every element, so distances
/// between sketches follow those between gradients, and no second set of gradients is kept.
struct GradientSketch {
  std::string parameter;
  std::vector<double> sums;  ///< The sums; empty if the parameter got no gradient.
};

/// The loss and the sketched gradients of one forward and backward pass.
struct Fingerprint {
  double loss = 0;
  std::vector<GradientSketch> gradients = {};
  bool drew_random_numbers = false;
  int operations = 0;  ///< The size of the autograd graph, if the subject counts it.
  /// The outputs and buffers, which stand in for the loss where that is unknown.
  std::vector<GradientSketch> values = {};

  bool finite() const;
};

/// A candidate's relative errors against a reference.
struct Deviation {
  double loss = 0;
  double gradient = 0;       ///< The error of the parameter whose gradient is furthest off.
  double gradient_norm = 0;  ///< The error of the norm of all gradients together.
  std::string parameter = {};
  double value = 0;  ///< The error of the output or buffer that is furthest off.
  std::string value_name = {};
};

Deviation deviation(const Fingerprint& candidate, const Fingerprint& reference);

struct Tolerance {
  double rounding;  ///< The relative error that this precision makes in a number.
  double loss;
  double gradient;

  bool accepts(const Deviation& deviation) const;

  /// Returns bounds raised to a multiple of `sensitivity`, the deviation that rounding the weights
  /// alone causes. A deep net with batch norm can turn one rounding into gradients that differ by
  /// half.
  Tolerance widened_by(const Deviation& sensitivity) const;

  std::string explain(const Deviation& deviation) const;
};

Tolerance tolerance_of(const Settings& settings, const SearchSpace& space);

}  // namespace autotrainer
#pragma GCC visibility pop
