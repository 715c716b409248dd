#pragma once

// Reads and sets whether CUDA matrix products use TF32, across torch's old and new interfaces.

namespace autotrainer {

bool tf32_enabled();
void enable_tf32(bool on);

/// Returns whether the program has chosen the precision of CUDA matrix products itself.
bool matmul_precision_is_set();

/// Returns whether the program lets the CPU's fp32 products or convolutions use a shorter type.
bool cpu_may_shorten_fp32();
inline constexpr auto kShortenedFp32 = "oneDNN's fp32 precision is lowered";

}  // namespace autotrainer
