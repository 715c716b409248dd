// Makes the kernels' results, and transposes images between the two layouts.

#include "kernels/operands.h"

#include <ATen/EmptyTensor.h>

namespace autotrainer::kernels {

at::Tensor new_floats(at::IntArrayRef sizes, at::MemoryFormat format) {
  return at::detail::empty_cpu(sizes, at::kFloat, /*pin_memory=*/false, format);
}

at::Tensor new_floats_if(bool is_wanted, at::IntArrayRef sizes, at::MemoryFormat format) {
  return is_wanted ? new_floats(sizes, format) : at::Tensor();
}

at::Tensor new_elementwise_result(const at::Tensor& input) {
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    if (input.is_contiguous(format)) {
      return at::detail::empty_cpu(input.sizes(), input.scalar_type(), /*pin_memory=*/false,
                                   format);
    }
  }
  return at::detail::empty_strided_cpu(input.sizes(), input.strides(), input.scalar_type());
}

at::Tensor laid_out(const at::Tensor& tensor, at::MemoryFormat format) {
  if (!tensor.defined() || tensor.is_contiguous(format)) {
    return tensor;
  }
  const bool to_planes = format == at::MemoryFormat::Contiguous;
  const auto other = to_planes ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  if (tensor.dim() != 4 || !tensor.is_contiguous(other)) {
    return tensor.contiguous(format);
  }
  auto relaid = new_floats(tensor.sizes(), format);
  const Index channels = tensor.size(1);
  const Index pixels = tensor.size(2) * tensor.size(3);
  transpose_each(floats_of(tensor), tensor.size(0), to_planes ? pixels : channels,
                 to_planes ? channels : pixels, floats_in(relaid));
  return relaid;
}

at::Tensor as_result(const at::Tensor& tensor, at::MemoryFormat format) {
  auto result = laid_out(tensor, format);
  if (result.defined()) {
    result.unsafeGetTensorImpl()->empty_tensor_restride(format);
  }
  return result;
}

bool has_unclear_layout(const at::Tensor& tensor) {
  return tensor.suggest_memory_format() == at::MemoryFormat::ChannelsLast
             ? tensor.numel() == tensor.size(0)
             : tensor.is_contiguous(at::MemoryFormat::ChannelsLast) && !tensor.is_contiguous();
}

}  // namespace autotrainer::kernels
