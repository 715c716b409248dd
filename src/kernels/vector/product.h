#pragma once

// The product of fp32 matrices, on which the convolutions, attention and recurrent layers rest too.

#include "kernels/vector/matrix.h"

namespace autotrainer::kernels {

/// Describes `out = start + left · right`.
struct Product {
  Index rows = 0;
  Index columns = 0;
  Index depth = 0;  ///< The columns of `left`, of which there is at least one.
  Matrix left;
  Matrix right;
  Rows out;
  /// It has contiguous rows, or no data for zeros. It may be `out`, or a bias with a stride of 0.
  Matrix start = {};
};

/// Computes a product, on several threads if it is large and this thread runs no share.
void multiply(const Product& product);

/// A right matrix that is copied once into the order that suits many products.
class Panels {
 public:
  Panels(Matrix right, Index depth, Index columns);

  /// Computes `out = start + left · right`, as `multiply` does.
  void multiply(Index rows, Matrix left, Rows out, Matrix start) const;

 private:
  Index depth_;
  Index columns_;
  Index width_;  ///< That of each panel.
  Scratch memory_;
};

/// Returns what a product costs, in the unit of `parts_for`.
constexpr Index cost_of_product(Index rows, Index columns, Index depth) {
  return rows * columns * depth / 16;
}

/// Returns a stride for rows of this length under which they do not evict each other from a cache.
constexpr Index spread_stride(Index columns) {
  const Index stride = round_up(columns, 16);
  return stride % 128 == 0 ? stride + 16 : stride;
}

}  // namespace autotrainer::kernels
