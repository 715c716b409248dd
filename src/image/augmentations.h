#pragma once

// Draws the steps of RandAugment, TrivialAugmentWide and AutoAugment.

#include <variant>
#include <vector>

#include "image/form.h"
#include "image/warps.h"

namespace autotrainer::image {

using Augmentations = std::vector<std::variant<Adjust, Warp>>;

// In each of these, `kind` and `size` are the image's.
Augmentations draw_steps(const RandAugment& given, Kind kind, Size size, Dice& dice);
Augmentations draw_steps(const TrivialAugmentWide& given, Kind kind, Size size, Dice& dice);
Augmentations draw_steps(const AutoAugment& given, Kind kind, Size size, Dice& dice);

}  // namespace autotrainer::image
