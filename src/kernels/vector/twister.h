#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#pragma GCC visibility push(default)
namespace autotrainer {

inline constexpr std::size_t kTwisterWords = 624;

/// A Mersenne twister (MT19937) whose state is kept elsewhere.
struct Twister {
  std::span<std::uint32_t, kTwisterWords> state;
  std::size_t used;  ///< The words of `state` that have been drawn.
};

/// Sets each element of the mask to 1 if a uniform number of 53 bits, made of the next two words,
/// is below `chance`.
void draw_mask(Twister& twister, double chance, std::span<std::uint8_t> mask);

}  // namespace autotrainer
#pragma GCC visibility pop
