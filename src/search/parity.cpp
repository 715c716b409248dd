// Measures how far a candidate's loss and gradients are from the baseline's, and sets the tolerance
// for each precision.

#include "autotrainer/search/parity.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>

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

using Sketches = std::vector<GradientSketch>;

double joint_norm(const Sketches& sketches) {
  double norm = 0;
  for (const auto& sketch : sketches) {
    norm = std::hypot(norm, distance(sketch.sums));
  }
  return norm;
}

/// Returns the relative error and the name of the tensor that is furthest off.
std::pair<double, std::string> furthest_off(const Sketches& candidate, const Sketches& reference) {
  if (candidate.size() != reference.size()) {
    return {std::numeric_limits<double>::infinity(), ""};
  }
  // The floor keeps tensors that are only rounding noise, like the gradient of a bias before batch
  // norm, from counting as huge relative errors.
  const double floor = 0.01 * (joint_norm(reference) + kTiny);
  std::pair<double, std::string> furthest;
  for (std::size_t i = 0; i < reference.size(); ++i) {
    const auto& [name, expected] = reference[i];
    const double error =
        distance(candidate[i].sums, expected) / std::max(distance(expected), floor);
    if (error > furthest.first) {
      furthest = {error, name};
    }
  }
  return furthest;
}

}  // namespace

bool Fingerprint::finite() const {
  return std::isfinite(loss + joint_norm(gradients) + joint_norm(values));
}

Deviation deviation(const Fingerprint& candidate, const Fingerprint& reference) {
  constexpr double kLeastLoss = 0.1;  // A loss near zero has no meaningful relative error.
  const double norm = joint_norm(reference.gradients) + kTiny;
  Deviation result{
      .loss = std::abs(candidate.loss - reference.loss) /
              std::max(std::abs(reference.loss), kLeastLoss),
      .gradient_norm = std::abs(joint_norm(candidate.gradients) + kTiny - norm) / norm};
  std::tie(result.gradient, result.parameter) =
      furthest_off(candidate.gradients, reference.gradients);
  std::tie(result.value, result.value_name) = furthest_off(candidate.values, reference.values);
  return result;
}

bool Tolerance::accepts(const Deviation& deviation) const {
  return deviation.loss <= loss && std::max(deviation.gradient, deviation.value) <= gradient &&
         deviation.gradient_norm <= std::min(gradient, kMostNormError);
}

Tolerance Tolerance::widened_by(const Deviation& sensitivity) const {
  constexpr double kMargin = 3;
  return {
      .rounding = rounding,
      .loss = std::max(loss, kMargin * sensitivity.loss),
      .gradient = std::max(gradient, kMargin * std::max(sensitivity.gradient, sensitivity.value))};
}

std::string Tolerance::explain(const Deviation& deviation) const {
  const auto sentence = [](const std::string& what, double error, double allowed) {
    return fmt::format("{} differs from the baseline's by {:.3g}% ({:.3g}% is allowed)", what,
                       100 * error, 100 * allowed);
  };
  if (deviation.loss > loss) {
    return sentence("the loss", deviation.loss, loss);
  }
  if (deviation.value > gradient) {
    return sentence(deviation.value_name, deviation.value, gradient);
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
