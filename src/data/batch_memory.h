#pragma once

// Declares the memory in which native loaders make their batches.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>

#pragma GCC visibility push(default)
namespace autotrainer {

using BatchMemory = std::shared_ptr<std::byte>;

/// An allocator that reuses a batch's memory once the program has released it. Fresh memory costs a
/// page fault for every 4 KiB, which takes as long as resizing an image.
class Recycler {
 public:
  /// Returns the one that all loaders share, so that idle memory does not grow with their number.
  /// It lasts as long as any of them holds it.
  static std::shared_ptr<Recycler> shared();

  BatchMemory operator()(std::size_t bytes);

 private:
  struct Kept {
    BatchMemory memory;
    std::size_t bytes;
  };

  std::mutex mutex_;
  std::deque<Kept> recent_;
};

/// Returns the memory of a tensor of bytes, which it keeps alive.
BatchMemory memory_of(at::Tensor bytes);
/// Returns the tensor that was given to `memory_of`.
at::Tensor owner_of(const BatchMemory& memory);
/// Returns a tensor in that memory, which it holds until it is freed or resized.
at::Tensor tensor_in(const BatchMemory& memory, at::IntArrayRef shape, at::ScalarType type);

}  // namespace autotrainer
#pragma GCC visibility pop
