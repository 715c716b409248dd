#pragma once

// Declares the sources from which image transforms draw their random parameters.

#include <cstdint>
#include <span>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer::image {

/// A source of random parameters. Transforms draw from it exactly as torchvision's do from torch,
/// so that dice which stand for torch's generator give torchvision's very parameters.
class Dice {
 public:
  Dice() = default;
  Dice(const Dice&) = delete;
  Dice& operator=(const Dice&) = delete;
  virtual ~Dice() = default;

  /// Returns a number from the range, with a float's precision.
  virtual float between(double least, double most) = 0;
  virtual int up_to(int most) = 0;
  virtual void fill_with_normal(std::span<float> values) = 0;
  /// Returns a number below `count`. The weights are equal if there are none.
  virtual int choice(int count, std::span<const double> weights) = 0;
  /// Returns the order in which RandomOrder applies that many transforms.
  virtual std::vector<int> order(int count) { return permutation(count); }

  /// Returns whether parameters that turn out unusable may be drawn anew.
  virtual bool may_draw_again() const { return false; }

  bool chance(double p) { return between(0, 1) < static_cast<float>(p); }
  std::vector<int> permutation(int count);

  /// Whether to draw in the sequence of torchvision's second version of the transforms.
  bool is_v2 = false;
};

/// Returns the `number`-th value of SplitMix64 from `seed`. Neighbouring arguments give unrelated
/// values.
constexpr std::uint64_t mixed(std::uint64_t seed, std::uint64_t number) {
  auto bits = seed + ((number + 1) * 0x9E3779B97F4A7C15);
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

/// Dice that follow from a seed alone. They avoid <random>, whose distributions differ between
/// standard libraries.
class SeededDice final : public Dice {
 public:
  explicit SeededDice(std::uint64_t seed) : seed_(seed) {}

  float between(double least, double most) override;
  int up_to(int most) override;
  void fill_with_normal(std::span<float> values) override;
  int choice(int count, std::span<const double> weights) override;
  bool may_draw_again() const override { return true; }

 private:
  std::uint64_t bits() { return mixed(seed_, throws_++); }

  std::uint64_t seed_;
  std::uint64_t throws_ = 0;
};

}  // namespace autotrainer::image
#pragma GCC visibility pop
