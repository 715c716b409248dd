#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace autotrainer {

using Indices = std::vector<std::int64_t>;

/// A negative index counts from the end. One that is out of range throws std::out_of_range.
std::int64_t checked_index(std::int64_t index, std::int64_t size);

/// Makes a whole batch from in-memory tensors at once, instead of slicing and stacking each sample.
class Gather {
 public:
  /// `columns` have a sample in each row, and are shared, not copied. An index passes through each
  /// of `subsets` in turn. With `pinned`, batches from host tensors are in page-locked memory.
  explicit Gather(std::vector<at::Tensor> columns, std::vector<Indices> subsets = {},
                  bool pinned = false);

  /// One new contiguous tensor for each column. Indices are taken as by `checked_index`.
  std::vector<at::Tensor> operator()(Indices indices) const;

  std::int64_t size() const;

 private:
  at::Tensor rows_of(const at::Tensor& column, const Indices& rows) const;

  std::vector<at::Tensor> columns_;
  std::vector<Indices> subsets_;
  bool pinned_;
};

}  // namespace autotrainer
