#pragma once

#include <ATen/core/Tensor.h>

namespace autotrainer {

/// With s = min(strength, 0.5): mirrors each image with probability s, and zeroes one square of it
/// whose side is s of the shorter one. Gives `images` themselves if s <= 0, or if they are no 4-D
/// float tensor; otherwise a new one.
at::Tensor augment_batch(const at::Tensor& images, double strength);

}  // namespace autotrainer
