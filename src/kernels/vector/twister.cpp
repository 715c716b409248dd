// Draws Bernoulli masks from a Mersenne twister in blocks. Highway includes this file once for each
// instruction set.

#include "kernels/vector/twister.h"

#include <algorithm>
#include <array>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/twister.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace autotrainer::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Word = std::uint32_t;

constexpr std::size_t kLag = 397;
constexpr std::size_t kRenewals = 8;  // So many states follow each other in one buffer.
constexpr std::size_t kWordLanes = HWY_LANES(Word);
constexpr hn::ScalableTag<Word> kWords;
using Words = hn::Vec<decltype(kWords)>;

HWY_INLINE Words each(Word word) { return hn::Set(kWords, word); }

/// Continues the sequence whose first state is given. A state is a whole number of vectors, and
/// each word depends on none that is fewer than 227 before it.
void renew(Word* words, std::size_t states) {
  for (std::size_t i = 0; i < states * kTwisterWords; i += kWordLanes) {
    const auto next = hn::LoadU(kWords, words + i + 1);
    const auto joined =
        (hn::LoadU(kWords, words + i) & each(0x80000000U)) | (next & each(0x7fffffffU));
    const auto twist = hn::IfThenElseZero(hn::TestBit(next, each(1)), each(0x9908b0dfU));
    hn::StoreU(hn::LoadU(kWords, words + i + kLag) ^ hn::ShiftRight<1>(joined) ^ twist, kWords,
               words + i + kTwisterWords);
  }
}

HWY_INLINE Words tempered(Words words) {
  words = words ^ hn::ShiftRight<11>(words);
  words = words ^ (hn::ShiftLeft<7>(words) & each(0x9d2c5680U));
  words = words ^ (hn::ShiftLeft<15>(words) & each(0xefc60000U));
  return words ^ hn::ShiftRight<18>(words);
}

/// Compares a vector of 53-bit numbers, each of two words, with a bound.
HWY_INLINE void compare(const Word* words, std::uint64_t bound, std::uint8_t* mask) {
  Words first;
  Words second;
  hn::LoadInterleaved2(kWords, words, first, second);
  const auto high = tempered(first) & each(0x1fffffU);
  const auto high_bound = each(static_cast<Word>(bound >> 32U));
  auto is_below = hn::Lt(high, high_bound);
  // The low half decides one case in two million.
  if (const auto is_tie = hn::Eq(high, high_bound); !hn::AllFalse(kWords, is_tie)) {
    const auto is_lower = hn::Lt(tempered(second), each(static_cast<Word>(bound)));
    is_below = hn::Or(is_below, hn::And(is_tie, is_lower));
  }
  const hn::Rebind<std::uint8_t, decltype(kWords)> bytes;
  hn::StoreU(hn::U8FromU32(hn::IfThenElseZero(is_below, each(1))), bytes, mask);
}

void compare_all(const Word* words, std::uint64_t bound, std::span<std::uint8_t> mask) {
  std::size_t i = 0;
  for (; i + kWordLanes <= mask.size(); i += kWordLanes) {
    compare(words + (2 * i), bound, &mask[i]);
  }
  std::array<Word, 2 * kWordLanes> last_words{};
  std::array<std::uint8_t, kWordLanes> last{};
  std::copy(words + (2 * i), words + (2 * mask.size()), last_words.begin());
  compare(last_words.data(), bound, last.data());
  std::copy_n(last.begin(), mask.size() - i, mask.subspan(i).begin());
}

void draw_in_blocks(Twister& twister, double chance, std::span<std::uint8_t> mask) {
  const auto bound = static_cast<std::uint64_t>(std::ceil(chance * 0x1p53));
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): each word is written before it is read.
  alignas(64) std::array<Word, (1 + kRenewals) * kTwisterWords> words;
  while (!mask.empty()) {
    const auto count = std::min(mask.size(), (words.size() - twister.used) / 2);
    const auto end = twister.used + (2 * count);
    const auto renewals = (end - 1) / kTwisterWords;
    std::ranges::copy(twister.state, words.begin());
    renew(words.data(), renewals);
    compare_all(&words[twister.used], bound, mask.first(count));
    std::copy_n(&words[renewals * kTwisterWords], kTwisterWords, twister.state.begin());
    twister.used = end - (renewals * kTwisterWords);
    mask = mask.subspan(count);
  }
}

}  // namespace autotrainer::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer {

HWY_EXPORT(draw_in_blocks);

void draw_mask(Twister& twister, double chance, std::span<std::uint8_t> mask) {
  HWY_DYNAMIC_DISPATCH(draw_in_blocks)(twister, chance, mask);
}

}  // namespace autotrainer
#endif
