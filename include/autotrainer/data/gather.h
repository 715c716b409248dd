#pragma once

// Declares Gather, which builds a batch from in-memory tensors by index.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

using Indices = std::vector<std::int64_t>;

/// Returns `index` as a position below `size`; a negative index counts from the end. Throws
/// std::out_of_range if it is out of range.
std::int64_t checked_index(std::int64_t index, std::int64_t size);

/// Makes a whole batch from in-memory tensors at once, instead of slicing and stacking each sample.
class Gather {
 public:
  /// Shares `columns`, which have a sample in each row, without copying them. An index is mapped
  /// through each of `subsets` in turn. With `pinned`, batches from host tensors are in page-locked
  /// memory.
  explicit Gather(std::vector<at::Tensor> columns, std::vector<Indices> subsets = {},
                  bool pinned = false);

  /// Returns one new contiguous tensor for each column. Indices are read as by `checked_index`.
  std::vector<at::Tensor> operator()(Indices indices) const;

  std::int64_t size() const;

 private:
  at::Tensor rows_of(const at::Tensor& column, const Indices& rows) const;

  std::vector<at::Tensor> columns_;
  std::vector<Indices> subsets_;
  bool pinned_;
};

}  // namespace autotrainer
#pragma GCC visibility pop
