// Draws Bernoulli masks from a Mersenne twister in blocks. Highway includes this file once for each
// instruction set, and the compiler vectorizes its loops.

#include "kernels/twister.h"

#include <algorithm>
#include <array>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/twister.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace autotrainer::HWY_NAMESPACE {

using Word = std::uint32_t;

constexpr std::size_t kLag = 397;
constexpr std::size_t kBlock = 1024;

HWY_INLINE Word successor(Word own, Word next, Word lagged) {
  const Word joined = (own & 0x80000000U) | (next & 0x7fffffffU);
  return lagged ^ (joined >> 1U) ^ (-(next & 1U) & 0x9908b0dfU);
}

/// Each word depends on none that is fewer than 227 before it, so these loops vectorize.
void renew(Word* state) {
  constexpr auto kWrap = kTwisterWords - kLag;
  for (std::size_t i = 0; i < kWrap; ++i) {
    state[i] = successor(state[i], state[i + 1], state[i + kLag]);
  }
  for (std::size_t i = kWrap; i + 1 < kTwisterWords; ++i) {
    state[i] = successor(state[i], state[i + 1], state[i - kWrap]);
  }
  state[kTwisterWords - 1] = successor(state[kTwisterWords - 1], state[0], state[kLag - 1]);
}

HWY_INLINE Word tempered(Word word) {
  word ^= word >> 11U;
  word ^= (word << 7U) & 0x9d2c5680U;
  word ^= (word << 15U) & 0xefc60000U;
  return word ^ (word >> 18U);
}

/// Compares each 53-bit number in two 32-bit halves, of which a vector holds twice as many.
void compare(const Word* words, std::uint64_t bound, std::span<float> mask) {
  const auto high_bound = static_cast<Word>(bound >> 32U);
  const auto low_bound = static_cast<Word>(bound);
  for (std::size_t i = 0; i < mask.size(); ++i) {
    const Word high = tempered(words[2 * i]) & 0x1fffffU;
    const Word borrow = tempered(words[(2 * i) + 1]) < low_bound ? 1 : 0;
    mask[i] = high < high_bound + borrow ? 1.0F : 0.0F;
  }
}

void take_words(Twister& twister, std::span<Word> words) {
  while (!words.empty()) {
    if (twister.used == kTwisterWords) {
      renew(twister.state.data());
      twister.used = 0;
    }
    const auto count = std::min(words.size(), kTwisterWords - twister.used);
    std::ranges::copy(twister.state.subspan(twister.used, count), words.begin());
    twister.used += count;
    words = words.subspan(count);
  }
}

void draw_in_blocks(Twister& twister, double chance, std::span<float> mask) {
  const auto bound = static_cast<std::uint64_t>(std::ceil(chance * 0x1p53));
  std::array<Word, 2 * kBlock> words{};
  for (std::size_t first = 0; first < mask.size(); first += kBlock) {
    const auto part = mask.subspan(first, std::min(kBlock, mask.size() - first));
    take_words(twister, std::span(words).first(2 * part.size()));
    compare(words.data(), bound, part);
  }
}

}  // namespace autotrainer::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer {

HWY_EXPORT(draw_in_blocks);

void draw_mask(Twister& twister, double chance, std::span<float> mask) {
  HWY_DYNAMIC_DISPATCH(draw_in_blocks)(twister, chance, mask);
}

}  // namespace autotrainer
#endif
