#pragma once

// Declares the random flip and cutout augmentation for batches of images.

#include <ATen/core/Tensor.h>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns a randomly augmented copy of a batch of images. With s = min(strength, 0.5), each image
/// is mirrored with probability s, and a square whose side is s times the shorter side is zeroed.
/// Returns `images` itself if s <= 0 or if it is not a 4-D float tensor.
at::Tensor augment_batch(const at::Tensor& images, double strength);

}  // namespace autotrainer
#pragma GCC visibility pop
