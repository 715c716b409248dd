#pragma once

// A kernel for `bernoulli_`, which draws the masks of every kind of dropout. It runs torch's own
// CPU generator in blocks, so the masks and all later random numbers stay the same, bit for bit.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <optional>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Fills a CPU tensor with ones at this chance, and zeros otherwise. Returns false, and draws
/// nothing, if torch should handle the call. That includes invalid arguments.
bool bernoulli_in_blocks(const at::Tensor& mask, double chance,
                         const std::optional<at::Generator>& generator);

/// Returns whether this build of torch draws its masks as that kernel does. Some builds use MKL
/// instead, and a later release may change its generator.
bool bernoulli_matches_torch();

}  // namespace autotrainer
#pragma GCC visibility pop
