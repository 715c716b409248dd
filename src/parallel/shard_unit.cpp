// Cuts parameters into one shard for each rank, gathers them for use, and reduces their gradients
// back to shards.

#include "parallel/shard_unit.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include "base/errors.h"

namespace autotrainer {
namespace {

std::int64_t part_size(const at::Tensor& whole, const Group& group) {
  return std::max<std::int64_t>(1, (whole.numel() + group.size() - 1) / group.size());
}

at::Tensor as_rows(const at::Tensor& whole, const Group& group) {
  auto flat = whole.to_dense().reshape(-1);
  if (const auto padding = (part_size(whole, group) * group.size()) - flat.numel(); padding > 0) {
    flat = at::constant_pad_nd(flat, {0, padding});
  }
  return flat.view({group.size(), -1});
}

}  // namespace

at::Tensor own_part(const at::Tensor& whole, const Group& group, c10::Device device) {
  return as_rows(whole.detach(), group)[group.rank()].to(device, whole.scalar_type(),
                                                         /*non_blocking=*/false, /*copy=*/true);
}

at::Tensor joined_parts(const at::Tensor& part, at::IntArrayRef sizes, const Group& group) {
  const auto flat = group.all_gather(part).view(-1);
  return flat.narrow(0, 0, c10::multiply_integers(sizes)).view(sizes).cpu();
}

ShardUnit::ShardUnit(const std::vector<at::Tensor>& parameters, Group group, c10::Device device)
    : group_(std::move(group)) {
  for (const auto& parameter : parameters) {
    const auto rows = at::empty({group_.size(), part_size(parameter, group_)},
                                at::dtype(parameter.scalar_type()).device(device));
    const auto whole = rows.view(-1).narrow(0, 0, parameter.numel()).view(parameter.sizes());
    pieces_.push_back({.parameter = parameter, .rows = rows, .whole = whole});
  }
  release();
}

std::vector<at::Tensor> ShardUnit::wholes() const {
  std::vector<at::Tensor> all(pieces_.size());
  std::ranges::transform(pieces_, all.begin(), &Piece::whole);
  return all;
}

std::vector<at::Tensor> ShardUnit::parameters() const {
  std::vector<at::Tensor> all(pieces_.size());
  std::ranges::transform(pieces_, all.begin(), &Piece::parameter);
  return all;
}

void ShardUnit::open() {
  // Without the guard, UseWatch would count set_data as a use.
  const at::DisableRecordFunctionGuard unwatched;
  for (auto& [parameter, rows, whole, part, part_grad] : pieces_) {
    require(parameter.sizes().equals({rows.size(1)}) && parameter.dtype() == rows.dtype() &&
                parameter.device() == rows.device(),
            "A sharded parameter has changed its shape, type or device. Convert the model before "
            "prepare, and load weights before prepare or inside a GatheredState.");
    part = parameter.variable_data();
    part_grad = std::exchange(parameter.mutable_grad(), {});
    parameter.set_data(whole);
  }
}

void ShardUnit::close() {
  const at::DisableRecordFunctionGuard unwatched;
  release();
  for (auto& piece : pieces_) {
    if (piece.part.defined()) {
      piece.parameter.set_data(std::exchange(piece.part, {}));
      piece.parameter.mutable_grad() = std::exchange(piece.part_grad, {});
    }
  }
}

void ShardUnit::allocate() const {
  try {
    for (const auto& piece : pieces_) {
      const auto& storage = piece.rows.storage();
      storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
    }
  } catch (const c10::Error&) {
    // The operator that needs these weights still runs. It should throw, and not read a null
    // pointer.
    for (const auto& piece : pieces_) {
      piece.rows.storage()
          .unsafeGetStorageImpl()
          ->release_data_and_set_meta_custom_data_ptr_error_msg_(
              "Gathering this sharded weight ran out of memory. Start again with a smaller batch.");
    }
    throw;
  }
}

void ShardUnit::gather() {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> parts;
  parts.reserve(pieces_.size());
  allocate();
  for (const auto& piece : pieces_) {
    parts.push_back(piece.part.defined() ? piece.part : piece.parameter);
  }
  const auto all = group_.all_gather(at::cat(parts));
  std::int64_t offset = 0;
  for (const auto& piece : pieces_) {
    piece.rows.copy_(all.narrow(1, offset, piece.rows.size(1)));
    offset += piece.rows.size(1);
  }
}

void ShardUnit::release() {
  for (const auto& piece : pieces_) {
    piece.rows.storage().set_data_ptr_noswap(c10::DataPtr(nullptr, piece.rows.device()));
  }
}

void ShardUnit::reduce() {
  std::vector<Piece*> used;
  std::vector<at::Tensor> gradients;
  for (auto& piece : pieces_) {
    if (const auto grad = std::exchange(piece.parameter.mutable_grad(), {}); grad.defined()) {
      used.push_back(&piece);
      gradients.push_back(as_rows(grad.detach(), group_));
    }
  }
  if (used.empty()) {
    return;
  }
  const auto rows = at::cat(std::exchange(gradients, {}), 1);
  const auto mean = group_.reduce_scatter(rows.div_(group_.size()));
  std::int64_t offset = 0;
  for (auto* piece : used) {
    // The gradient must not be a view, which LibTorch's own zero_grad would refuse.
    const auto own = mean.narrow(0, offset, piece->part.numel()).variable_data();
    piece->part_grad = piece->part_grad.defined() ? piece->part_grad.add_(own) : own;
    offset += own.numel();
  }
}

}  // namespace autotrainer
