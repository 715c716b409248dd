// Stands in for CUDA graphs in builds without CUDA, and reports that they are unavailable.

#include "device/graph.h"

#include <stdexcept>

namespace autotrainer {

std::string cuda_graph_obstacle() {
  return "autotrainer was built without CUDA; rebuild it with a CUDA torch and its toolkit";
}

std::unique_ptr<Graph> make_cuda_graph(c10::Device /*device*/) {
  throw std::runtime_error(cuda_graph_obstacle());
}

}  // namespace autotrainer
