#pragma once

// Activations that need an exponential, and their gradients, over fp32 arrays.

#include <cstdint>

#include "kernels/vector/parallel.h"

namespace autotrainer::kernels {

enum class Activation : std::uint8_t { tanh, sigmoid, silu, gelu, gelu_by_tanh };

/// Applies an activation. `output` may be `input`.
void activate(Activation activation, const float* input, Index count, float* output);

/// Computes the gradient of SiLU or of a GELU from the activation's input.
void activate_backward(Activation activation, const float* grad_output, const float* input,
                       Index count, float* grad_input);

/// Computes the exponential of a contiguous matrix, times a number for each row.
void scale_powers(const float* exponents, Index rows, Index columns, const float* scales,
                  float* out);

}  // namespace autotrainer::kernels
