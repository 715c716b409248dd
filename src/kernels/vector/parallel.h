#pragma once

// Shares a kernel's loops among torch's threads, and gives it temporary memory.
//
// The shares depend only on the sizes and the number of threads, so results repeat bit for bit.

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>

namespace autotrainer::kernels {

using Index = std::int64_t;

constexpr Index divide_up(Index count, Index size) { return (count + size - 1) / size; }
constexpr Index round_up(Index count, Index size) { return divide_up(count, size) * size; }

/// One thread's part of a loop.
struct Share {
  Index part = 0;
  Index begin = 0;
  Index end = 0;

  Index size() const { return end - begin; }
};

using SharedWork = c10::function_ref<void(Share)>;

/// Returns the number of threads that are worth starting for `count` items, which together cost as
/// much as one pass over `floats` values. It is 1 on a thread that already runs a share.
Index parts_for(Index count, Index floats);

/// Divides `count` items evenly, and runs each part on a thread of its own.
void in_parts(Index parts, Index count, SharedWork work);

inline void in_parallel(Index count, Index floats, SharedWork work) {
  in_parts(parts_for(count, floats), count, work);
}

/// Uninitialized floats from torch's allocator, so that the memory pool serves them too.
class Scratch {
 public:
  explicit Scratch(Index floats);
  float* data() const { return data_; }

 private:
  std::shared_ptr<void> owner_;
  float* data_ = nullptr;
};

/// An array that is the sum of one array for each thread.
class PartialSums {
 public:
  PartialSums(Index parts, Index size, float* total);

  /// Sets a part's array to zero, and returns it.
  float* begin(Index part) const;
  /// Adds all parts up, once each has been begun.
  void finish() const;

 private:
  Index parts_;
  Index size_;
  float* total_;
  Scratch others_;
};

}  // namespace autotrainer::kernels
