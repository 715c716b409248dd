#pragma once

#include <cstdint>
#include <vector>

namespace autotrainer {

/// A module of a model. In a list of them the root comes first, and a parent before its children.
struct Layer {
  int parent = -1;
  std::int64_t bytes = 0;  ///< Of its own parameters, without its children's.
  bool is_stack = false;   ///< Its children are called one by one, as a Sequential's are.
  bool callable = true;    ///< A list of modules is not.
  bool is_matrix = false;  ///< A linear layer or a convolution that its parent calls.
  /// Another layer that is this same module or has one of its parameters; -1 if there is none.
  int tied_to = -1;
};

/// The layers to shard as units, beside the root, which takes the rest. A unit's parameters exist
/// only during its own call. So units are the members of stacks, which nothing else reaches into,
/// and never hold one end of a tie. A model with no stack has its large matrices as units.
std::vector<int> sharding_units(const std::vector<Layer>& layers);

/// The layers whose activations to recompute: the outermost members of stacks that are blocks of
/// several layers.
std::vector<int> checkpointed_blocks(const std::vector<Layer>& layers);

/// Where to cut `sizes` into runs of neighbours that are gathered together: each run's end.
std::vector<std::size_t> gather_runs(const std::vector<std::int64_t>& sizes);

}  // namespace autotrainer
