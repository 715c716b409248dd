#include "image/kernels.h"

#include <cstring>
#include <vector>

namespace autotrainer::image {
namespace {

using Weights = std::span<const std::int32_t>;
using Ints4 = std::int32_t __attribute__((vector_size(16)));
using Ints8 = std::int32_t __attribute__((vector_size(32)));
using Ints16 = std::int32_t __attribute__((vector_size(64)));

/// A lane for each pixel and a sum for each channel, which needs no shuffles.
template <typename Ints>
[[gnu::always_inline]] inline void blend(const Pixel* first, std::ptrdiff_t stride, Weights weights,
                                         Pixel* out, int count) {
  constexpr int kWidth = sizeof(Ints) / sizeof(Pixel);
  const Ints half = Ints{} + (1 << (kWeightBits - 1));
  for (int x = 0; x < count; x += kWidth) {
    Ints sums[] = {half, half, half};
    const Pixel* row = first + x;
    for (std::size_t tap = 0; tap < weights.size(); ++tap) {
      Ints pixels;
      std::memcpy(&pixels, row + (static_cast<std::ptrdiff_t>(tap) * stride), sizeof pixels);
      for (int channel = 0; channel < 3; ++channel) {
        sums[channel] += ((pixels >> (8 * channel)) & 255) * weights[tap];
      }
    }
    Ints blended{};
    for (int channel = 0; channel < 3; ++channel) {
      Ints level = sums[channel] >> kWeightBits;
      level = level < 0 ? 0 : level;
      level = level > 255 ? 255 : level;
      blended |= level << (8 * channel);
    }
    std::memcpy(out + x, &blended, sizeof blended);
  }
}

[[gnu::always_inline]] inline void to_floats(const Pixel* __restrict pixels, int count, int channel,
                                             float factor, float offset, float* __restrict out) {
  for (int x = 0; x < count; ++x) {
    const auto level = static_cast<std::int32_t>((pixels[x] >> (8 * channel)) & 255);
    out[x] = (static_cast<float>(level) * factor) + offset;
  }
}

// Chosen by hand, since ifunc resolvers run before the sanitizers are ready.
#define AUTOTRAINER_KERNELS(name, Ints, ...)                                                       \
  struct name {                                                                                    \
    __VA_ARGS__ static void blend_rows(const Pixel* first, std::ptrdiff_t stride, Weights weights, \
                                       Pixel* out, int count) {                                    \
      blend<Ints>(first, stride, weights, out, count);                                             \
    }                                                                                              \
    __VA_ARGS__ static void write_floats(const Pixel* pixels, int count, int channel,              \
                                         float factor, float offset, float* out) {                 \
      to_floats(pixels, count, channel, factor, offset, out);                                      \
    }                                                                                              \
    static constexpr Kernels kAll = {#name, blend_rows, write_floats};                             \
  }

AUTOTRAINER_KERNELS(Baseline, Ints4);  // SSE2 or NEON.
#ifdef __x86_64__
AUTOTRAINER_KERNELS(Avx2, Ints8, [[gnu::target("avx2")]]);
AUTOTRAINER_KERNELS(Avx512, Ints16, [[gnu::target("avx512f")]]);
#endif

std::vector<Kernels> find_supported() {
  std::vector<Kernels> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) {
    found.push_back(Avx512::kAll);
  }
  if (__builtin_cpu_supports("avx2")) {
    found.push_back(Avx2::kAll);
  }
#endif
  found.push_back(Baseline::kAll);
  return found;
}

}  // namespace

std::span<const Kernels> supported_kernels() {
  // Never destroyed, as a loader's threads may still run while the program exits.
  static const auto* supported = new std::vector(find_supported());
  return *supported;
}

}  // namespace autotrainer::image
