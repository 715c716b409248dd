// Applies masks of bytes. The compiler vectorizes these loops for each instruction set.

#include "kernels/vector/masking.h"

#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/masking.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {

void scale_floats(const float* HWY_RESTRICT values, const std::uint8_t* HWY_RESTRICT kept,
                  Index count, float scale, float* HWY_RESTRICT out) {
  for (Index i = 0; i < count; ++i) {
    out[i] = values[i] * (static_cast<float>(kept[i]) * scale);
  }
}

void scale_bf16(const Bf16Bits* HWY_RESTRICT values, const std::uint8_t* HWY_RESTRICT kept,
                Index count, float scale, Bf16Bits* HWY_RESTRICT out) {
  for (Index i = 0; i < count; ++i) {
    const auto value = std::bit_cast<float>(std::uint32_t{values[i]} << 16U);
    const auto bits = std::bit_cast<std::uint32_t>(value * (static_cast<float>(kept[i]) * scale));
    // This rounds to the nearest even number. A product of two bf16 numbers that is NaN stays so.
    out[i] = static_cast<Bf16Bits>((bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
  }
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(scale_floats);
HWY_EXPORT(scale_bf16);

void scale_kept(const float* values, const std::uint8_t* kept, Index count, float scale,
                float* out) {
  in_parallel(count, count, [&](Share own) {
    const auto loop = HWY_DYNAMIC_DISPATCH(scale_floats);
    loop(values + own.begin, kept + own.begin, own.size(), scale, out + own.begin);
  });
}

void scale_kept(const Bf16Bits* values, const std::uint8_t* kept, Index count, float scale,
                Bf16Bits* out) {
  in_parallel(count, count, [&](Share own) {
    const auto loop = HWY_DYNAMIC_DISPATCH(scale_bf16);
    loop(values + own.begin, kept + own.begin, own.size(), scale, out + own.begin);
  });
}

}  // namespace autotrainer::kernels
#endif
