// Implements the seeded source of random parameters.

#include "image/dice.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

namespace autotrainer::image {
namespace {

/// Returns a fraction below 1 from the highest 24 bits, which a float holds exactly.
float fraction_of(std::uint64_t bits) { return static_cast<float>(bits >> 40) * 0x1p-24F; }

}  // namespace

std::vector<int> Dice::permutation(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  for (int i = 0; i + 1 < count; ++i) {
    std::swap(numbers[i], numbers[i + up_to(count - 1 - i)]);
  }
  return numbers;
}

float SeededDice::between(double least, double most) {
  return static_cast<float>(least + ((most - least) * fraction_of(bits())));
}

int SeededDice::up_to(int most) {
  return static_cast<int>(static_cast<double>(bits() >> 11) * 0x1p-53 * (most + 1.0));
}

void SeededDice::fill_with_normal(std::span<float> values) {
  for (std::size_t i = 0; i < values.size(); i += 2) {  // This is Box and Muller's method.
    const auto both = bits();
    const float radius = std::sqrt(-2 * std::log(1 - fraction_of(both)));
    const float angle = 2 * std::numbers::pi_v<float> * fraction_of(both << 24);
    values[i] = radius * std::cos(angle);
    if (i + 1 < values.size()) {
      values[i + 1] = radius * std::sin(angle);
    }
  }
}

int SeededDice::choice(int count, std::span<const double> weights) {
  if (weights.empty()) {
    return up_to(count - 1);
  }
  double rest = fraction_of(bits()) * std::accumulate(weights.begin(), weights.end(), 0.0);
  int chosen = 0;
  for (; chosen + 1 < count && rest >= weights[chosen]; ++chosen) {
    rest -= weights[chosen];
  }
  return chosen;
}

}  // namespace autotrainer::image
