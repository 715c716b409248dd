#pragma once

// Declares the unit of sharded training: a group of parameters that are gathered together.

#include <ATen/core/Tensor.h>

#include <vector>

#include "autotrainer/parallel/group.h"

namespace autotrainer {

/// Returns this rank's shard of `whole`, which is flattened, padded with zeros and cut equally.
at::Tensor own_part(const at::Tensor& whole, const Group& group, c10::Device device);
/// Gathers the ranks' shards into the whole tensor, in host memory. This inverts `own_part`.
at::Tensor joined_parts(const at::Tensor& part, at::IntArrayRef sizes, const Group& group);

/// Neighbouring parameters that are gathered together, and whose gradients are reduced together.
/// Each parameter stays the same object. While the unit is closed, it holds this rank's shard.
/// While the unit is open, it has its true shape, but has memory only between `gather` and
/// `release`; views that autograd has saved share that memory.
class ShardUnit {
 public:
  /// Takes parameters of one type that are still whole and are about to be sharded.
  ShardUnit(const std::vector<at::Tensor>& parameters, Group group, c10::Device device);

  /// Returns the full-size tensors that back the parameters while the unit is open.
  std::vector<at::Tensor> wholes() const;
  std::vector<at::Tensor> parameters() const;

  void open();
  /// Turns the parameters back into shards, and drops gradients that were not reduced.
  void close();

  void gather();
  void release();

  /// Adds the ranks' mean of the whole gradients to the shards' gradients, and frees the whole
  /// ones.
  void reduce();

 private:
  struct Piece {
    at::Tensor parameter;
    at::Tensor rows;  ///< The memory of `whole`, with a row for each rank.
    at::Tensor whole;
    at::Tensor part = {};  ///< The shard and its gradient, kept here while the unit is open.
    at::Tensor part_grad = {};
  };

  void allocate() const;

  std::vector<Piece> pieces_;
  Group group_;
};

}  // namespace autotrainer
