#pragma once

// The passes over a batch of images that batch norm and group norm are made of, in both layouts.

#include "kernels/vector/parallel.h"

namespace autotrainer::kernels {

/// Some channels of some images. Each array of numbers below has one for each of those channels.
struct Channels {
  Index images = 0;
  Index count = 0;
  Index pixels = 0;
  bool are_innermost = false;  ///< If so, these are all channels of their images.
  Index image_stride = 0;
};

/// Computes each channel's mean, and the sum of its squared distances from that.
void moments_of(const Channels& channels, const float* input, float* means, float* squares);

/// Computes each channel's sums of the gradient, and of its products with the centred input.
void gradient_sums_of(const Channels& channels, const float* grad, const float* input,
                      const float* means, float* sums, float* products);

/// The numbers of `output = scale · (input − mean) + shift + grad_scale · grad`.
struct ChannelMap {
  const float* means = nullptr;
  const float* scales = nullptr;
  const float* shifts = nullptr;
  const float* grad_scales = nullptr;  ///< It is null where there is no gradient.
};

void map_channels(const Channels& channels, const ChannelMap& map, const float* input,
                  const float* grad, float* output);

}  // namespace autotrainer::kernels
