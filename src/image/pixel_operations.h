#pragma once

// Declares the operations on packed pixels, which compute as Pillow does. Each may overwrite its
// input, and returns the result.

#include "image/picture.h"
#include "image/warps.h"

namespace autotrainer::image {

Picture greyed(const Picture& picture);
// These two need the whole image.
Picture adjusted(const Picture& picture, const Adjust& adjust, bool rounds_blends,
                 Scratch& scratch);
Picture warped(const Picture& picture, const Warp& warp, Scratch& scratch);

}  // namespace autotrainer::image
