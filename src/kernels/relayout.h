#pragma once

// Moves fp32 images or filters between memory layouts, on torch's threads.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace autotrainer {

using IndexedWork = c10::function_ref<void(std::int64_t)>;

/// Calls `work` for each index below `count`, on several threads if there are enough floats.
void for_each_in_parallel(std::int64_t count, std::int64_t floats_for_each, IndexedWork work);

/// Copies between 4-D tensors of any strides. The channels are the inner loop, where `copy_` would
/// loop over a few pixels. `before` is called with each index of the first dimension just before
/// that part is copied, so that both share one trip to memory.
void copy_by_channel(
    const at::Tensor& to, const at::Tensor& from, IndexedWork before = [](std::int64_t) {});

/// Returns an (N, C, H, W) tensor as a contiguous (N, H, W, C) one, which is a view if it can be.
at::Tensor pixel_by_pixel(const at::Tensor& images);

}  // namespace autotrainer
