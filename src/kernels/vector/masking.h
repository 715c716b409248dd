#pragma once

// Passes that apply a mask of one byte for each element, or make one.

#include <cstdint>

#include "kernels/vector/parallel.h"

namespace autotrainer::kernels {

/// The bits of a bf16 number.
using Bf16Bits = std::uint16_t;

// These multiply each value by `scale` where its byte is 1, and by zero where it is 0.
void scale_kept(const float* values, const std::uint8_t* kept, Index count, float scale,
                float* out);
void scale_kept(const Bf16Bits* values, const std::uint8_t* kept, Index count, float scale,
                Bf16Bits* out);

}  // namespace autotrainer::kernels
