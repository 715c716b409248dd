#pragma once

// Declares the interface to CUDA graphs, which compiles with or without CUDA.

#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <string>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Device work that is recorded once and then replayed without running its host code.
class Graph {
 public:
  using Work = std::function<void()>;

  virtual ~Graph() = default;

  /// Runs `work` on the CUDA stream that will record it, so that libraries set themselves up.
  virtual void warm_up(const Work& work) = 0;
  /// Runs `work`, and returns whether the host waited for the device in it.
  virtual bool waits_in(const Work& work) = 0;
  /// Records `work` without running its kernels.
  virtual void capture(const Work& work) = 0;
  virtual void replay() = 0;
};

/// Returns why this build has no CUDA graphs, or an empty string if it has them.
std::string cuda_graph_obstacle();

std::unique_ptr<Graph> make_cuda_graph(c10::Device device);

}  // namespace autotrainer
#pragma GCC visibility pop
