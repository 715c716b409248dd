#pragma once

// Switches convolution weights to and from the channels_last memory layout.

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Returns whether a parameter is the weight of a convolution over `spatial_dims` dimensions.
bool is_conv_weight(const std::string& name, const at::Tensor& parameter, int spatial_dims);

/// Changes the layout of the 2-D convolutions' weights and their gradients. They stay the same
/// objects, so an optimizer keeps working. The activations follow the weights' layout by
/// themselves.
void set_channels_last(const NamedTensors& parameters, bool on);

/// Returns whether the convolutions' weights are in channels_last already.
bool is_channels_last(const NamedTensors& parameters);

/// Returns whether an error is torch's refusal to `view` a tensor that channels_last has reordered.
bool is_layout_error(std::string_view message);

/// The message for the user when such an error switches channels_last off during training.
inline constexpr const char* kLayoutFallback =
    "channels_last is switched off, as the model calls view() on its activations; reshape() would "
    "allow it";

/// Returns whether two tensors of one shape keep their elements in the same order.
bool same_order_in_memory(const at::Tensor& a, const at::Tensor& b);

/// Gives `companion`, a gradient or optimizer state, its parameter's strides. Fused optimizers
/// walk raw memory, and on a CPU are silently wrong otherwise.
void match_layout(const at::Tensor& parameter, const at::Tensor& companion);

}  // namespace autotrainer
#pragma GCC visibility pop
