// Copies the chosen rows of in-memory tensors into new batch tensors.

#include "autotrainer/data/gather.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <cstring>
#include <stdexcept>

#include "base/errors.h"

namespace autotrainer {
namespace {

bool is_raw_host_memory(const at::Tensor& column) {
  return column.is_cpu() && column.is_contiguous() && !column.is_conj() && !column.is_neg();
}

void require_rows_in_all(const std::vector<at::Tensor>& columns) {
  for (const auto& column : columns) {
    require(column.defined() && column.dim() > 0 && column.layout() == at::kStrided,
            "A tensor loader needs dense tensors with a sample in each row.");
    if (column.size(0) != columns.front().size(0)) {  // The message is too dear for every batch.
      throw std::invalid_argument(c10::str("The tensors have ", columns.front().size(0), " and ",
                                           column.size(0),
                                           " rows. Give each a row for every sample."));
    }
  }
}

}  // namespace

std::int64_t checked_index(std::int64_t index, std::int64_t size) {
  if (index < -size || index >= size) {
    throw std::out_of_range(
        c10::str("Index ", index, " is out of range for ", size, " samples. Check the sampler."));
  }
  return index < 0 ? index + size : index;
}

Gather::Gather(std::vector<at::Tensor> columns, std::vector<Indices> subsets, bool pinned)
    : columns_(std::move(columns)), subsets_(std::move(subsets)), pinned_(pinned) {
  require(!columns_.empty(), "A tensor loader needs at least one tensor.");
  require_rows_in_all(columns_);
}

std::int64_t Gather::size() const {
  return subsets_.empty() ? columns_.front().size(0) : std::ssize(subsets_.front());
}

std::vector<at::Tensor> Gather::operator()(Indices indices) const {
  require_rows_in_all(columns_);  // The program may have resized or replaced their data.
  const at::NoGradGuard no_gradients;
  for (auto& index : indices) {
    for (const auto& subset : subsets_) {
      index = subset[checked_index(index, std::ssize(subset))];
    }
    index = checked_index(index, columns_.front().size(0));
  }
  std::vector<at::Tensor> batch;
  batch.reserve(columns_.size());
  for (const auto& column : columns_) {
    batch.push_back(rows_of(column, indices));
  }
  return batch;
}

at::Tensor Gather::rows_of(const at::Tensor& column, const Indices& rows) const {
  constexpr std::size_t kWorthThreads = std::size_t{1} << 20;
  at::DimVector sizes(column.sizes());
  sizes[0] = std::ssize(rows);
  auto batch = at::empty(sizes, column.options().pinned_memory(pinned_ && column.is_cpu()));
  if (batch.numel() == 0) {
    return batch;
  }
  if (!is_raw_host_memory(column) || batch.nbytes() >= kWorthThreads) {
    return at::index_select_out(batch, column, 0, at::tensor(rows).to(column.device()));
  }
  const auto row_bytes = batch.nbytes() / rows.size();
  const auto* from = static_cast<const std::byte*>(column.const_data_ptr());
  auto* to = static_cast<std::byte*>(batch.mutable_data_ptr());
  for (const auto row : rows) {
    std::memcpy(to, from + (row * row_bytes), row_bytes);
    to += row_bytes;
  }
  return batch;
}

}  // namespace autotrainer
