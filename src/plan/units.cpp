// Chooses, from a model's tree of modules and their sizes, which layers to shard or recompute as
// units and which parameters to gather together.

#include "plan/units.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace autotrainer {
namespace {

constexpr std::int64_t kMebibyte = 1 << 20;

class Tree {
 public:
  using Filter = std::function<bool(int)>;

  explicit Tree(const std::vector<Layer>& layers)
      : layers_(layers), children_(layers.size()), bytes_(layers.size()) {
    for (int layer = size() - 1; layer >= 0; --layer) {
      bytes_[layer] += layers[layer].bytes;
      if (const int parent = layers[layer].parent; parent >= 0) {
        bytes_.at(parent) += bytes_[layer];
        children_[parent].insert(children_[parent].begin(), layer);
      }
    }
  }

  int size() const { return static_cast<int>(layers_.size()); }
  std::int64_t bytes(int layer) const { return bytes_[layer]; }
  bool has_children(int layer) const { return !children_[layer].empty(); }

  bool is_stacked(int layer) const {
    const auto& self = layers_[layer];
    return self.parent >= 0 && layers_[self.parent].is_stack && self.callable && bytes(layer) > 0;
  }

  /// Marks the layers that contain one of two tied layers but not the other.
  std::vector<bool> splits_tied_weights() const {
    std::vector<bool> marks(size());
    for (int layer = 0; layer < size(); ++layer) {
      // The later of two layers is never the other's ancestor, so the two climb until they meet.
      for (int a = layer, b = layers_[layer].tied_to; b >= 0 && a != b;) {
        auto& later = a > b ? a : b;
        marks[later] = true;
        later = layers_[later].parent;
      }
    }
    return marks;
  }

  /// Returns the outermost layers below `top` for which `passes` holds. One that `is_coarse` is
  /// replaced by the passing layers inside it, if they hold most of its bytes.
  std::vector<int> outermost(int top, const Filter& passes, const Filter& is_coarse) const {
    std::vector<int> found;
    for (const int child : children_[top]) {
      auto inside = outermost(child, passes, is_coarse);
      if (passes(child) && (!is_coarse(child) || 2 * bytes(inside) <= bytes(child))) {
        inside = {child};
      }
      found.insert(found.end(), inside.begin(), inside.end());
    }
    return found;
  }

 private:
  std::int64_t bytes(const std::vector<int>& some) const {
    return std::transform_reduce(some.begin(), some.end(), std::int64_t{0}, std::plus(),
                                 [this](int layer) { return bytes(layer); });
  }

  const std::vector<Layer>& layers_;
  std::vector<std::vector<int>> children_;
  std::vector<std::int64_t> bytes_;
};

}  // namespace

std::vector<int> sharding_units(const std::vector<Layer>& layers) {
  const Tree tree(layers);
  const auto splits_tied_weights = tree.splits_tied_weights();
  const auto is_coarse = [&](int layer) { return 4 * tree.bytes(layer) > tree.bytes(0); };
  auto units = tree.outermost(
      0, [&](int layer) { return tree.is_stacked(layer) && !splits_tied_weights[layer]; },
      is_coarse);
  if (units.empty()) {
    const auto is_large_matrix = [&](int layer) {
      return layers[layer].is_matrix && !splits_tied_weights[layer] &&
             tree.bytes(layer) >= kMebibyte;
    };
    return tree.outermost(0, is_large_matrix, is_coarse);
  }
  // A normalization layer between two matrices is not worth a collective of its own.
  const int largest = std::ranges::max(units, {}, [&](int unit) { return tree.bytes(unit); });
  const auto least = std::min(tree.bytes(largest) / 10, kMebibyte);
  std::erase_if(units, [&](int unit) { return tree.bytes(unit) < least; });
  return units;
}

std::vector<int> checkpointed_blocks(const std::vector<Layer>& layers) {
  const Tree tree(layers);
  // Recomputing most of the model at once would bring the peak memory back.
  return tree.outermost(
      0, [&](int layer) { return tree.is_stacked(layer) && tree.has_children(layer); },
      [&](int layer) { return 2 * tree.bytes(layer) > tree.bytes(0); });
}

std::vector<std::size_t> gather_runs(const std::vector<std::int64_t>& sizes) {
  // A run is small enough that the few in memory at once are a fraction of the model, and no larger
  // than the interconnect needs to reach its full speed.
  const auto total = std::reduce(sizes.begin(), sizes.end(), std::int64_t{0});
  const auto room = std::min(total / 16, 64 * kMebibyte);
  std::vector<std::size_t> ends;
  std::int64_t filled = 0;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    filled += sizes[i];
    const bool next_is_small =
        i + 1 < sizes.size() && 8 * sizes[i + 1] < room && filled < 2 * std::max(room, sizes[i]);
    if (i + 1 == sizes.size() || (filled >= room && !next_is_small)) {
      ends.push_back(i + 1);
      filled = 0;
    }
  }
  return ends;
}

}  // namespace autotrainer
