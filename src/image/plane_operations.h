#pragma once

// Declares the operations that move or mix the values of planes, as torchvision does on tensors.
// Each may overwrite its input, and returns the result.

#include "image/picture.h"
#include "image/plan.h"

namespace autotrainer::image {

Planes reshaped(Planes planes, const Geometry& geometry, Scratch& scratch);
Planes warped(const Planes& planes, const Warp& warp, Scratch& scratch);
Planes blurred(const Planes& planes, const Blur& blur, Scratch& scratch);
Planes patched(const Planes& planes, const Patch& patch);
Planes scaled(const Planes& planes, const Scale& scale);

}  // namespace autotrainer::image
