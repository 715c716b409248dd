// Implements a CPU allocator for torch that keeps large freed blocks for reuse, which saves the
// page faults of allocating them again in each step.

#include "device/memory_pool.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <deque>
#include <list>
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

/// Returns the bytes that the pool may hold. Gradients and activations peak at different times and
/// have different sizes, so it needs up to twice its peak. That must not cost the process more than
/// a quarter of the memory that it has beside, and so a fifth of the whole.
std::size_t most_bytes_for(std::size_t peak) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const auto of_process = static_cast<std::size_t>(usage.ru_maxrss) * 1024;
  return peak + std::clamp(of_process / 5, peak / 4, peak);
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
    void* block = take(bytes);
    if (block == nullptr) {
      return source_->allocate(bytes);
    }
    return {block, block, raw_deleter(), c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* block) { instance().give_back(block); };
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void enable(bool on) {
    if (on) {
      std::call_once(installed_, [this] { install(); });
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
    std::size_t size;
    std::size_t spared = 0;  ///< The bytes of smaller blocks that were released in its place.
  };
  using IdleList = std::list<Idle>;
  using IdleBySize = std::map<std::size_t, std::deque<IdleList::iterator>>;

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

  /// Returns a block, or null if torch's own allocator should serve the request.
  void* take(std::size_t bytes) {
    const auto size = block_size(bytes);
    const std::scoped_lock lock(mutex_);
    void* block = take_idle(size);
    if (block != nullptr) {
      c10::profiledCPUMemoryReporter().New(block, bytes);
    } else if (block = allocate_fresh(size); block == nullptr) {
      return nullptr;
    }
    in_use_[block] = size;
    used_bytes_ += size;
    peak_bytes_ = std::max(peak_bytes_, used_bytes_);
    return block;
  }

  /// Returns the block of this size that was freed last, and so may still be in the CPU's cache.
  void* take_idle(std::size_t size) {
    const auto alike = idle_by_size_.find(size);
    if (alike == idle_by_size_.end()) {
      return nullptr;
    }
    ++reuses_;
    return remove_idle(alike, /*takes_latest=*/true);
  }

  void* remove_idle(IdleBySize::iterator alike, bool takes_latest) {
    auto& blocks = alike->second;
    const auto entry = takes_latest ? blocks.back() : blocks.front();
    void* block = entry->block;
    idle_bytes_ -= entry->size;
    idle_.erase(entry);
    takes_latest ? blocks.pop_back() : blocks.pop_front();
    if (blocks.empty()) {
      idle_by_size_.erase(alike);
    }
    return block;
  }

  /// Returns null if memory is short, so that torch tries the exact size and raises its own error.
  /// It does so under the memory profiler too, to which torch would report the rounded size.
  void* allocate_fresh(std::size_t size) {
    const auto needed = used_bytes_ + size;
    release_idle_over(most_bytes_for(std::max(peak_bytes_, needed)) - needed);
    try {
      return c10::memoryProfilingEnabled() ? nullptr : source_->raw_allocate(size);
    } catch (const std::exception&) {
      release_idle_over(0);
      return nullptr;
    }
  }

  void give_back(void* block) {
    const std::scoped_lock lock(mutex_);
    const auto ours = in_use_.extract(block);
    used_bytes_ -= ours ? ours.mapped() : 0;
    if (ours && enabled_) {
      const auto size = ours.mapped();
      c10::profiledCPUMemoryReporter().Delete(block);
      idle_by_size_[size].push_back(idle_.insert(idle_.end(), {.block = block, .size = size}));
      idle_bytes_ += size;
    } else {
      source_->raw_deallocate(block);
    }
  }

  /// Releases the blocks that have been idle longest, until at most `bytes` remain. A step may
  /// need a large block again soon, so a smaller one that suffices goes first, until that has cost
  /// more than the large one would.
  void release_idle_over(std::size_t bytes) {
    while (idle_bytes_ > bytes) {
      auto& oldest = idle_.front();
      const auto enough = oldest.spared < oldest.size ? idle_bytes_ - bytes : oldest.size;
      const auto alike = idle_by_size_.lower_bound(std::min(enough, oldest.size));
      oldest.spared += alike->first;
      source_->raw_deallocate(remove_idle(alike, /*takes_latest=*/false));
    }
  }

  UseCount& reuses_ = uses_of("memory_pool");
  std::once_flag installed_;
  c10::Allocator* source_ = nullptr;
  std::atomic<bool> enabled_ = false;
  std::mutex mutex_;
  std::unordered_map<void*, std::size_t> in_use_;
  IdleList idle_;  ///< This list, and that of each size, has the oldest block first.
  IdleBySize idle_by_size_;
  std::size_t used_bytes_ = 0;
  std::size_t idle_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
};

}  // namespace

void enable_memory_pool(bool on) { Pool::instance().enable(on); }

bool memory_pool_enabled() { return Pool::instance().enabled(); }

std::size_t memory_pool_idle_bytes() { return Pool::instance().idle_bytes(); }

}  // namespace autotrainer
