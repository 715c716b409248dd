#pragma once

// What the kernels ask of their tensors, and how they move images between the two layouts.

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <optional>
#include <tuple>

#include "kernels/attempt.h"
#include "kernels/vector/matrix.h"

namespace autotrainer::kernels {

using OptionalTensor = std::optional<at::Tensor>;
/// The gradients of three operands, such as the input, the weight and the bias.
using Gradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

inline constexpr Declined kNotFp32{"an operand is not in fp32"};
inline constexpr Declined kUnclearLayout{"the strides of an operand fit no single layout"};
// Whether NaN or infinity times a skipped zero counts as NaN depends on torch's own algorithm.
inline constexpr Declined kNotFinite{"an operand holds NaN or infinity"};

/// Returns whether each of these tensors is undefined or in fp32.
template <typename... Tensors>
bool are_fp32(const Tensors&... tensors) {
  return ((!tensors.defined() || tensors.scalar_type() == at::kFloat) && ...);
}

/// Returns whether a tensor has these dimensions and some values.
inline bool has_values(const at::Tensor& tensor, Index dimensions) {
  return tensor.defined() && tensor.dim() == dimensions && tensor.numel() > 0;
}

/// Returns whether a tensor is undefined, or a contiguous vector of this length.
inline bool is_absent_or_vector(const at::Tensor& tensor, Index length) {
  return !tensor.defined() ||
         (tensor.dim() == 1 && tensor.size(0) == length && tensor.is_contiguous());
}

/// Returns whether these numbers cover the dimensions, within bounds. One number stands for all.
inline bool covers(at::IntArrayRef values, Index dimensions, Index least) {
  return (values.size() == 1 || std::ssize(values) == dimensions) &&
         std::ranges::all_of(values,
                             [&](Index value) { return value >= least && value <= 1 << 15; });
}

/// Returns whether dropout at this chance draws a mask.
inline bool is_proper_chance(double chance) { return chance > 0 && chance < 1; }

inline at::Tensor given(const OptionalTensor& tensor) { return tensor.value_or(at::Tensor()); }

// These return null for an undefined tensor.
inline const float* floats_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr;
}
inline float* floats_in(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr<float>() : nullptr;
}

/// Returns the last two dimensions of a tensor.
inline Matrix matrix_of(const at::Tensor& tensor) {
  return {floats_of(tensor), tensor.stride(-2), tensor.stride(-1)};
}

/// Returns an uninitialized fp32 tensor, without the cost of the dispatcher.
at::Tensor new_floats(at::IntArrayRef sizes,
                      at::MemoryFormat format = at::MemoryFormat::Contiguous);
/// Returns that tensor if it is wanted, and otherwise an undefined one.
at::Tensor new_floats_if(bool is_wanted, at::IntArrayRef sizes,
                         at::MemoryFormat format = at::MemoryFormat::Contiguous);

/// Returns an uninitialized tensor like the result of an operator on each element of a dense one.
at::Tensor new_elementwise_result(const at::Tensor& input);

/// Returns a tensor that is contiguous in a layout, which is the given one if that is so already.
at::Tensor laid_out(const at::Tensor& tensor, at::MemoryFormat format);

/// Returns a result of ours with exactly the strides that a new tensor has in this layout.
at::Tensor as_result(const at::Tensor& tensor, at::MemoryFormat format);

/// Returns whether torch's tests of layout contradict each other, as they can for dimensions of
/// size 1. Its kernels then differ in the layout of their results.
bool has_unclear_layout(const at::Tensor& tensor);

}  // namespace autotrainer::kernels
