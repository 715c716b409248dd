// Switches convolution weights, their gradients and optimizer state between memory layouts.

#include "autotrainer/device/layout.h"

#include <ATen/ATen.h>

#include "base/text.h"

namespace autotrainer {

bool same_order_in_memory(const at::Tensor& a, const at::Tensor& b) {
  for (std::int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) {
      return false;
    }
  }
  return true;
}

bool is_conv_weight(const std::string& name, const at::Tensor& parameter, int spatial_dims) {
  return name.ends_with("weight") && parameter.dim() == 2 + spatial_dims;
}

void set_channels_last(const NamedTensors& parameters, bool on) {
  const auto format = on ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  for (const auto& [name, parameter] : parameters) {
    if (is_conv_weight(name, parameter, 2)) {
      // `contiguous` would leave a 1x1 convolution's strides ambiguous.
      const auto data = parameter.variable_data();
      if (const auto relaid = at::empty(data.sizes(), data.options(), format);
          relaid.strides() != data.strides()) {
        parameter.set_data(relaid.copy_(data));
      }
      match_layout(parameter, parameter.grad());
    }
  }
}

bool is_channels_last(const NamedTensors& parameters) {
  bool any = false;
  for (const auto& [name, parameter] : parameters) {
    if (is_conv_weight(name, parameter, 2)) {
      if (!parameter.is_contiguous(at::MemoryFormat::ChannelsLast)) {
        return false;
      }
      any |= parameter.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
    }
  }
  return any;
}

bool is_layout_error(std::string_view message) {
  return contains(message, "view size is not compatible");
}

void match_layout(const at::Tensor& parameter, const at::Tensor& companion) {
  if (companion.defined() && companion.layout() == at::kStrided &&
      companion.sizes() == parameter.sizes() && !same_order_in_memory(parameter, companion)) {
    const auto data = companion.variable_data();
    companion.set_data(at::empty_like(parameter.variable_data(), data.options()).copy_(data));
  }
}

}  // namespace autotrainer
