#pragma once

// A kernel for `bernoulli_`, which draws the masks of every kind of dropout. It runs torch's own
// CPU generator in blocks, so the masks and all later random numbers stay the same, bit for bit.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <optional>

#include "kernels/attempt.h"

#pragma GCC visibility push(default)
namespace autotrainer {

inline constexpr auto kOtherMasks = "this build of torch draws its masks in another way";

/// Fills a plain CPU tensor with ones at this chance, and zeros otherwise.
Attempt<at::Tensor&> bernoulli_in_blocks(at::Tensor& mask, double chance,
                                         std::optional<at::Generator> generator);

/// Returns contiguous bytes that are 1 at this chance, as `bernoulli_` would draw them next.
at::Tensor draw_kept(at::IntArrayRef sizes, double chance);

/// Returns whether this build of torch draws its masks as that kernel does. Some builds use MKL
/// instead, and a later release may change its generator.
bool bernoulli_matches_torch();

}  // namespace autotrainer
#pragma GCC visibility pop
