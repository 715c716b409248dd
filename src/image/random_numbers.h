#pragma once

// Defines the small seeded random generator from which image transforms draw their parameters.

#include <cstdint>

namespace autotrainer::image {

/// Returns the `number`-th value of SplitMix64 from `seed`. Neighbouring arguments give unrelated
/// values.
constexpr std::uint64_t mixed(std::uint64_t seed, std::uint64_t number) {
  auto bits = seed + ((number + 1) * 0x9E3779B97F4A7C15);
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

/// A random generator that gives the same values on every platform. It avoids <random>, whose
/// distributions differ between standard libraries.
class RandomNumbers {
 public:
  explicit RandomNumbers(std::uint64_t seed) : seed_(seed) {}

  double unit() { return static_cast<double>(mixed(seed_, throws_++) >> 11) * 0x1p-53; }
  double between(double least, double most) { return least + ((most - least) * unit()); }
  int up_to(int most) { return static_cast<int>(unit() * (most + 1.0)); }

 private:
  std::uint64_t seed_;
  std::uint64_t throws_ = 0;
};

}  // namespace autotrainer::image
