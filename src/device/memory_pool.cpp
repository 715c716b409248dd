// Implements a CPU allocator for torch that keeps large freed blocks for reuse, which saves the
// page faults of allocating them again in each step.

#include "device/memory_pool.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>

#include "plan/technique.h"

namespace autotrainer {
namespace {

constexpr std::size_t kSmallestBlock = std::size_t{128} << 10;

/// Rounds `bytes` up to one of sixteen sizes for each doubling, so that batches of varying length
/// can share blocks.
std::size_t block_size(std::size_t bytes) {
  const auto step = std::bit_floor(bytes) / 16;
  return (bytes + step - 1) / step * step;
}

/// The pooling allocator. Once installed it stays, and forwards requests while it is off, because
/// oneDNN frees raw blocks through whichever allocator is current by then.
class Pool final : public c10::Allocator {
 public:
  /// Returns the only pool. It is never destroyed, since tensors outlive static objects.
  static Pool& instance() {
    static auto* pool = new Pool;
    return *pool;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (!enabled_ || bytes < kSmallestBlock || bytes > SIZE_MAX / 2) {
      return source_->allocate(bytes);
    }
    void* block = take(block_size(bytes));
    return {block, block, raw_deleter(), c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* block) { instance().give_back(block); };
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void enable(bool on) {
    if (on && source_ == nullptr) {
      install();
    }
    const std::scoped_lock lock(mutex_);
    enabled_ = on;
    if (!on) {
      release_idle_over(0);
      peak_bytes_ = 0;
    }
  }

  bool enabled() const { return enabled_; }

  std::size_t idle_bytes() {
    const std::scoped_lock lock(mutex_);
    return idle_bytes_;
  }

 private:
  struct Idle {
    void* block;
    std::uint64_t since;
  };

  void install() {
    source_ = c10::GetCPUAllocator();
    c10::SetCPUAllocator(this);
    // A loader's worker must not inherit a held lock, nor keep a pool of its own.
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] {
                     instance().enabled_ = false;
                     instance().mutex_.unlock();
                   });
  }

  void* take(std::size_t size) {
    const std::scoped_lock lock(mutex_);
    void* block = nullptr;
    // The last block of this size was freed most recently, and may still be in the CPU's cache.
    if (auto [first, last] = idle_.equal_range(size); first != last) {
      block = (--last)->second.block;
      idle_.erase(last);
      idle_bytes_ -= size;
      ++reuses_;
    } else {
      const auto needed = used_bytes_ + size;
      release_idle_over((std::max(peak_bytes_, needed) / 4 * 5) - needed);
      block = allocate_fresh(size);
    }
    in_use_[block] = size;
    used_bytes_ += size;
    peak_bytes_ = std::max(peak_bytes_, used_bytes_);
    return block;
  }

  void* allocate_fresh(std::size_t size) {
    try {
      return source_->raw_allocate(size);
    } catch (const std::exception&) {
      release_idle_over(0);
      return source_->raw_allocate(size);
    }
  }

  void give_back(void* block) {
    const std::scoped_lock lock(mutex_);
    const auto ours = in_use_.extract(block);
    used_bytes_ -= ours ? ours.mapped() : 0;
    if (ours && enabled_) {
      idle_.emplace(ours.mapped(), Idle{.block = block, .since = ++clock_});
      idle_bytes_ += ours.mapped();
    } else {
      source_->raw_deallocate(block);
    }
  }

  void release_idle_over(std::size_t bytes) {
    while (idle_bytes_ > bytes) {
      const auto oldest =
          std::ranges::min_element(idle_, {}, [](auto& entry) { return entry.second.since; });
      source_->raw_deallocate(oldest->second.block);
      idle_bytes_ -= oldest->first;
      idle_.erase(oldest);
    }
  }

  UseCount& reuses_ = uses_of("memory_pool");
  c10::Allocator* source_ = nullptr;
  std::atomic<bool> enabled_ = false;
  std::mutex mutex_;
  std::unordered_map<void*, std::size_t> in_use_;
  std::multimap<std::size_t, Idle> idle_;
  std::size_t used_bytes_ = 0;
  std::size_t idle_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
  std::uint64_t clock_ = 0;
};

}  // namespace

void enable_memory_pool(bool on) { Pool::instance().enable(on); }

bool memory_pool_enabled() { return Pool::instance().enabled(); }

std::size_t memory_pool_idle_bytes() { return Pool::instance().idle_bytes(); }

}  // namespace autotrainer
