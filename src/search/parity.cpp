// Measures how far a candidate's loss and gradients are from the baseline's, and sets the tolerance
// for each precision.

#include "autotrainer/search/parity.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/format.h"

namespace autotrainer {
namespace {

constexpr double kTiny = 1e-30;
// However sensitive the model, rounding preserves the gradients' norm. A wrong scale does not.
constexpr double kMostNormError = 0.4;

/// Returns the Euclidean distance between two sketches. A missing gradient counts as zeros.
double distance(const std::vector<double>& a, const std::vector<double>& b = {}) {
  double squares = 0;
  for (std::size_t i = 0; i < std::max(a.size(), b.size()); ++i) {
    const double difference = (i < a.size() ? a[i] : 0) - (i < b.size() ? b[i] : 0);
    squares += difference * difference;
  }
  return std::sqrt(squares);
}

double joint_norm(const Fingerprint& fingerprint) {
  double norm = 0;
  for (const auto& gradient : fingerprint.gradients) {
    norm = std::hypot(norm, distance(gradient.sums));
  }
  return norm;
}

}  // namespace

bool Fingerprint::finite() const { return std::isfinite(loss) && std::isfinite(joint_norm(*this)); }

Deviation deviation(const Fingerprint& candidate, const Fingerprint& reference) {
  // Floors keep a loss near zero, and gradients that are only rounding noise (a bias before batch
  // norm), from counting as huge relative errors.
  constexpr double kLeastLoss = 0.1;
  constexpr double kLeastShareOfNorm = 0.01;
  const double norm = joint_norm(reference) + kTiny;
  Deviation result{.loss = std::abs(candidate.loss - reference.loss) /
                           std::max(std::abs(reference.loss), kLeastLoss),
                   .gradient_norm = std::abs(joint_norm(candidate) + kTiny - norm) / norm};
  if (candidate.gradients.size() != reference.gradients.size()) {
    result.gradient = std::numeric_limits<double>::infinity();
    return result;
  }
  for (std::size_t i = 0; i < reference.gradients.size(); ++i) {
    const auto& [name, expected] = reference.gradients[i];
    const double error = distance(candidate.gradients[i].sums, expected) /
                         std::max(distance(expected), kLeastShareOfNorm * norm);
    if (error > result.gradient) {
      result.gradient = error;
      result.parameter = name;
    }
  }
  return result;
}

bool Tolerance::accepts(const Deviation& deviation) const {
  return deviation.loss <= loss && deviation.gradient <= gradient &&
         deviation.gradient_norm <= std::min(gradient, kMostNormError);
}

Tolerance Tolerance::widened_by(const Deviation& sensitivity) const {
  constexpr double kMargin = 3;
  return {.rounding = rounding,
          .loss = std::max(loss, kMargin * sensitivity.loss),
          .gradient = std::max(gradient, kMargin * sensitivity.gradient)};
}

std::string Tolerance::explain(const Deviation& deviation) const {
  const auto sentence = [](const std::string& what, double error, double allowed) {
    return fmt::format("{} differs from the baseline's by {:.3g}% ({:.3g}% is allowed)", what,
                       100 * error, 100 * allowed);
  };
  if (deviation.loss > loss) {
    return sentence("the loss", deviation.loss, loss);
  }
  if (deviation.gradient > gradient) {
    return sentence("the gradient of " + deviation.parameter, deviation.gradient, gradient);
  }
  return sentence("the gradient norm", deviation.gradient_norm, std::min(gradient, kMostNormError));
}

Tolerance tolerance_of(const Settings& settings, const SearchSpace& space) {
  const auto uses = [&](Precision type) {
    return settings.precision == type || space.weights == type;
  };
  if (uses(Precision::bf16)) {
    return {.rounding = 0x1p-8, .loss = 3e-2, .gradient = 0.1};
  }
  if (uses(Precision::fp16) || settings.tf32 || space.tf32_convolutions) {
    return {.rounding = 0x1p-11, .loss = 5e-3, .gradient = 0.03};
  }
  // The rounding is above fp32's 2^-24, since a long sum in another order gathers many roundings.
  return {.rounding = 0x1p-17, .loss = 1e-4, .gradient = 5e-3};
}

}  // namespace autotrainer
