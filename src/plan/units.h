#pragma once

// Declares how a model's layers are grouped for sharding and for gradient checkpointing.

#include <cstdint>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// A module of a model. In a list of them the root comes first, and a parent before its children.
struct Layer {
  int parent = -1;
  std::int64_t bytes = 0;  ///< The size of its own parameters, without its children's.
  bool is_stack = false;   ///< Whether its children are called one by one, as a Sequential's are.
  bool callable = true;    ///< Whether it can be called, which a list of modules cannot.
  bool is_matrix = false;  ///< Whether it is a linear layer or a convolution that its parent calls.
  /// Another layer that is this same module or has one of its parameters; -1 if there is none.
  int tied_to = -1;
};

/// Returns the layers to shard as units, beside the root, which takes the rest. A unit's parameters
/// exist only during its own call. So units are the children of stacks, which nothing else reaches
/// into, and never share a parameter with a layer outside. In a model with no stack, the large
/// matrices are the units.
std::vector<int> sharding_units(const std::vector<Layer>& layers);

/// Returns the layers whose activations to recompute: the outermost children of stacks that are
/// blocks of several layers.
std::vector<int> checkpointed_blocks(const std::vector<Layer>& layers);

/// Cuts `sizes` into runs of neighbours that are gathered together, and returns each run's end.
std::vector<std::size_t> gather_runs(const std::vector<std::int64_t>& sizes);

}  // namespace autotrainer
#pragma GCC visibility pop
