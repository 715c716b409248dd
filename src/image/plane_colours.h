#pragma once

// Declares the changes of colour on planes, which compute as torchvision does on tensors. Each may
// overwrite its input, and returns the result. With `are_bytes`, the values are whole levels up to
// 255 and stay so; otherwise white is 1.

#include "image/picture.h"

namespace autotrainer::image {

Planes greyed(const Planes& planes, int channels, bool are_bytes, Scratch& scratch);
Planes adjusted(const Planes& planes, const Adjust& adjust, bool are_bytes, Scratch& scratch);

}  // namespace autotrainer::image
