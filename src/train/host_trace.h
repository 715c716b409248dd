#pragma once

// Notices when the host's part of a forward pass changes, which a CUDA graph would miss.

#include <c10/core/Device.h>

#include <cstddef>
#include <functional>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Runs `work`, and returns a hash of all that a graph on this device would freeze: the operators
/// outside the backward pass, their numbers and shapes, the values of host tensors, and the
/// addresses of other tensors that `work` did not compute.
std::size_t host_trace_of(const std::function<void()>& work, c10::Device device);

}  // namespace autotrainer
#pragma GCC visibility pop
