#pragma once

// Scaled dot-product attention in fp32, with masks and dropout. The scores of a few queries at a
// time stay in the cache, and the backward pass computes them again.

#include <cstdint>

#include "kernels/vector/matrix.h"

namespace autotrainer::kernels {

/// A (batch, head, position, feature) array whose features are contiguous.
template <typename Float>
struct Heads {
  Float* data = nullptr;
  Index batch_stride = 0;
  Index head_stride = 0;
  Index row_stride = 0;
};

struct Attention {
  Index batch = 0;
  Index heads = 0;
  Index queries = 0;
  Index keys = 0;
  Index key_features = 0;
  Index value_features = 0;
  float scale = 1;
  bool is_causal = false;
  Heads<const float> query;
  Heads<const float> key;
  Heads<const float> value;
  Heads<const float> mask = {};  ///< It is added to the scores, and may have no data.
  /// A contiguous byte for each score, which is 1 where dropout keeps it. It may be null.
  const std::uint8_t* kept = nullptr;
  float kept_scale = 1;
};

struct AttentionGradients {
  Heads<float> query;
  Heads<float> key;
  Heads<float> value;
  Heads<float> scores = {};  ///< It has no data unless the mask needs a gradient.
};

// Both passes return false if they have met NaN or infinity, which torch spreads in other ways.

/// `log_sums` gets the logarithm of each query's sum of powers, as its only feature.
bool attend(const Attention& attention, Heads<float> output, Heads<float> log_sums);

bool attend_backward(const Attention& attention, Heads<const float> grad_output,
                     Heads<const float> log_sums, const AttentionGradients& gradients);

}  // namespace autotrainer::kernels
