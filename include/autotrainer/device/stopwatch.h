#pragma once

#include <c10/core/Device.h>

#include <memory>

namespace c10 {
struct Event;
}  // namespace c10

namespace autotrainer {

/// A moment. On a GPU it is an event in the current stream, so the time between two is the device's
/// own, and taking one does not make the host wait.
class Mark {
 public:
  explicit Mark(c10::Device device);

  bool has_passed() const;
  /// Waits until the device has reached this one.
  double seconds_since(const Mark& earlier) const;

 private:
  double host_seconds_;
  std::shared_ptr<c10::Event> event_;
};

/// The current GPU if this process has begun to use it, else the CPU.
c10::Device device_in_use();

/// The most that tensors on the GPU, or the process on the host, have ever taken.
std::int64_t peak_memory_bytes(c10::Device device);

}  // namespace autotrainer
