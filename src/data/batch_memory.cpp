// Recycles the memory of batches, and wraps it as tensors.

#include "data/batch_memory.h"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <utility>

namespace autotrainer {
namespace {

/// A deleter that keeps alive the tensor that owns a batch's memory.
struct Owner {
  at::Tensor bytes;

  void operator()(std::byte* /*data*/) { bytes.reset(); }
};

/// Asks for huge pages in the memory, each of which saves 512 page faults.
void prefer_huge_pages(void* data, std::size_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    ::madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

}  // namespace

BatchMemory memory_of(at::Tensor bytes) {
  auto* data = static_cast<std::byte*>(bytes.mutable_data_ptr());
  return {data, Owner{.bytes = std::move(bytes)}};
}

at::Tensor owner_of(const BatchMemory& memory) { return std::get_deleter<Owner>(memory)->bytes; }

at::Tensor tensor_in(const BatchMemory& memory, at::IntArrayRef shape, at::ScalarType type) {
  return at::for_blob(memory.get(), shape)
      .deleter([memory](void* /*data*/) {})
      .options(type)
      .allocator(c10::GetDefaultCPUAllocator())
      .resizeable_storage()
      .make_tensor();
}

// Neither function waits for its lock, which a fork may have copied while another thread held it.

std::shared_ptr<Recycler> Recycler::shared() {
  static std::mutex mutex;
  static std::weak_ptr<Recycler> current;
  const std::unique_lock lock(mutex, std::try_to_lock);
  auto recycler = lock ? current.lock() : nullptr;
  if (!recycler) {
    recycler = std::make_shared<Recycler>();
  }
  if (lock) {
    current = recycler;
  }
  return recycler;
}

BatchMemory Recycler::operator()(std::size_t bytes) {
  const auto fresh = [&] {
    return memory_of(at::empty({static_cast<std::int64_t>(bytes)}, at::kByte));
  };
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    return fresh();
  }
  constexpr std::size_t kRemembered = 8;
  const auto free = std::ranges::find_if(recent_, [&](auto& kept) {
    return kept.bytes >= bytes && kept.bytes / 2 <= bytes && kept.memory.use_count() == 1;
  });
  if (free != recent_.end()) {
    // The fence orders our writes after the last user's reads.
    std::atomic_thread_fence(std::memory_order_acquire);
    return free->memory;
  }
  std::erase_if(recent_, [](auto& kept) { return kept.memory.use_count() == 1; });
  if (recent_.size() == kRemembered) {
    recent_.pop_front();
  }
  const auto memory = fresh();
  prefer_huge_pages(memory.get(), bytes);
  recent_.push_back({.memory = memory, .bytes = bytes});
  return memory;
}

}  // namespace autotrainer
