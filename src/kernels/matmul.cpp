// Checks the operands of a matrix product, and hands their memory to our vector code.

#include "kernels/matmul.h"

#include "kernels/vector/product.h"

namespace autotrainer::kernels {
namespace {

bool can_multiply(const at::Tensor& left, const at::Tensor& right, Index dimensions) {
  return has_values(left, dimensions) && has_values(right, dimensions) &&
         left.size(-1) == right.size(-2);
}

Product product_of(const at::Tensor& left, const at::Tensor& right, const at::Tensor& out) {
  return {.rows = left.size(-2),
          .columns = right.size(-1),
          .depth = left.size(-1),
          .left = matrix_of(left),
          .right = matrix_of(right),
          .out = {floats_in(out), right.size(-1)}};
}

bool is_one(const at::Scalar& factor) {
  return !factor.isBoolean() && !factor.isComplex() && factor.toDouble() == 1;
}

}  // namespace

Attempt<at::Tensor> mm(const at::Tensor& left, const at::Tensor& right) {
  if (!can_multiply(left, right, 2)) {
    return Declined{};
  }
  if (!are_fp32(left, right)) {
    return kNotFp32;
  }
  auto out = new_floats({left.size(0), right.size(1)});
  multiply(product_of(left, right, out));
  return out;
}

Attempt<at::Tensor> addmm(const at::Tensor& start, const at::Tensor& left, const at::Tensor& right,
                          const at::Scalar& beta, const at::Scalar& alpha) {
  if (!can_multiply(left, right, 2) || !is_one(beta) || !is_one(alpha)) {
    return Declined{};
  }
  const bool is_matrix = start.dim() == 2 && start.size(0) == left.size(0);
  if ((start.dim() != 1 && !is_matrix) || start.size(-1) != right.size(1) ||
      start.stride(-1) != 1) {
    return Declined{};
  }
  if (!are_fp32(start, left, right)) {
    return kNotFp32;
  }
  auto out = new_floats({left.size(0), right.size(1)});
  auto product = product_of(left, right, out);
  product.start = {floats_of(start), is_matrix ? start.stride(0) : 0};
  multiply(product);
  return out;
}

Attempt<at::Tensor> bmm(const at::Tensor& left, const at::Tensor& right) {
  if (!can_multiply(left, right, 3) || left.size(0) != right.size(0)) {
    return Declined{};
  }
  if (!are_fp32(left, right)) {
    return kNotFp32;
  }
  const Index count = left.size(0);
  auto out = new_floats({count, left.size(1), right.size(2)});
  const auto first = product_of(left, right, out);
  const Index cost = cost_of_product(first.rows, first.columns + 16, first.depth + 16);
  in_parallel(count, count * cost, [&](Share own) {
    for (Index i = own.begin; i < own.end; ++i) {
      auto product = first;
      product.left.data += i * left.stride(0);
      product.right.data += i * right.stride(0);
      product.out.data += i * out.stride(0);
      multiply(product);
    }
  });
  return out;
}

}  // namespace autotrainer::kernels
