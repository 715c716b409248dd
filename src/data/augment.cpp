// Applies a random horizontal flip and a cutout to each image of a batch.

#include "autotrainer/data/augment.h"

#include <ATen/ATen.h>

#include <cmath>

#include "base/errors.h"

namespace autotrainer {

at::Tensor augment_batch(const at::Tensor& images, double strength) {
  require(!std::isnan(strength), "strength is NaN. Give a number from 0 to 0.5.");
  strength = std::min(strength, 0.5);
  if (strength <= 0 || images.dim() != 4 || !images.is_floating_point()) {
    return images;
  }
  const auto count = images.size(0);
  const auto integers = images.options().dtype(at::kLong);
  const auto shorter = static_cast<double>(std::min(images.size(2), images.size(3)));
  const auto side = static_cast<std::int64_t>(std::nearbyint(strength * shorter));
  const auto band = [&](std::int64_t length) {
    const auto offsets =
        at::arange(length, integers) - at::randint(length - side + 1, {count, 1}, integers);
    return (offsets >= 0) & (offsets < side);
  };
  const auto flips = at::rand({count, 1, 1, 1}, images.options().dtype(at::kFloat)) < strength;
  const auto rows = band(images.size(2)).view({count, 1, images.size(2), 1});
  const auto columns = band(images.size(3)).view({count, 1, 1, images.size(3)});
  return at::where(flips, images.flip(3), images).masked_fill(rows & columns, 0);
}

}  // namespace autotrainer
