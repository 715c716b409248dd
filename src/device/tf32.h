#pragma once

// Reads and sets whether CUDA matrix products use TF32, across torch's old and new interfaces.

namespace autotrainer {

bool tf32_enabled();
void enable_tf32(bool on);

/// Returns whether the program has chosen the precision of CUDA matrix products itself.
bool matmul_precision_is_set();

}  // namespace autotrainer
