#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "autotrainer/parallel/group.h"

namespace autotrainer {

/// A rank's part of `whole`: it is flattened, padded with zeros, and cut into equal parts.
at::Tensor own_part(const at::Tensor& whole, const Group& group, c10::Device device);
/// The inverse, in host memory.
at::Tensor joined_parts(const at::Tensor& part, at::IntArrayRef sizes, const Group& group);

/// Neighbouring parameters that are gathered together, and whose gradients are reduced together.
/// A parameter stays the same object. Closed, it is this rank's part. Open, it has its true shape,
/// and memory only between `gather` and `release`; views that autograd has saved share that memory.
class ShardUnit {
 public:
  /// They are whole, of one type, and about to become parts.
  ShardUnit(const std::vector<at::Tensor>& parameters, Group group, c10::Device device);

  /// The tensors that the parameters are while they are open.
  std::vector<at::Tensor> wholes() const;
  std::vector<at::Tensor> parameters() const;

  void open();
  /// Drops gradients that were not reduced.
  void close();

  void gather();
  void release();

  /// Adds the ranks' mean of the whole gradients to those of the parts, and frees the whole ones.
  void reduce();

 private:
  struct Piece {
    at::Tensor parameter;
    at::Tensor rows;  ///< The memory of `whole`, with a row for each rank.
    at::Tensor whole;
    at::Tensor part = {};  ///< The parameter's own data and gradient, while it is open.
    at::Tensor part_grad = {};
  };

  void allocate() const;

  std::vector<Piece> pieces_;
  Group group_;
};

}  // namespace autotrainer
