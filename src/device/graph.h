#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <string>

namespace autotrainer {

/// Device work that is recorded once and replayed without the host's part of it.
class Graph {
 public:
  using Work = std::function<void()>;

  virtual ~Graph() = default;

  /// Really runs `work`, on the stream that will record, so that libraries set themselves up.
  virtual void warm_up(const Work& work) = 0;
  /// Records `work` without running its kernels.
  virtual void capture(const Work& work) = 0;
  virtual void replay() = 0;
};

/// Why this build has no CUDA graphs; empty if it has.
std::string cuda_graph_obstacle();

std::unique_ptr<Graph> make_cuda_graph(c10::Device device);

}  // namespace autotrainer
