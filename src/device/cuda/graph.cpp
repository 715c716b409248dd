// Captures and replays CUDA graphs. This file is compiled only in builds with CUDA.

#include "device/graph.h"

#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

namespace autotrainer {
namespace {

void order(c10::Stream first, c10::Stream then) {
  c10::Event done(c10::kCUDA);
  done.record(first);
  done.block(then);
}

class CudaGraph final : public Graph {
 public:
  explicit CudaGraph(c10::Device device)
      : stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device.index())) {}

  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;

  /// Waits for the last replay, which may still be using the graph's memory.
  ~CudaGraph() override {
    try {
      replayed_.synchronize();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): at exit, CUDA may be gone.
    }
  }

  void warm_up(const Work& work) override {
    const auto outer = c10::cuda::getCurrentCUDAStream(stream_.device_index());
    order(outer, stream_);
    {
      const c10::cuda::CUDAStreamGuard guard(stream_);
      work();
    }
    order(stream_, outer);
  }

  void capture(const Work& work) override {
    c10::cuda::getCurrentCUDAStream(stream_.device_index()).synchronize();
    c10::cuda::CUDACachingAllocator::emptyCache();  // A capture cannot free cached blocks.
    warm_up([&] {
      // The capture mode is thread-local, so that another thread may go on pinning memory.
      graph_.capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
      try {
        work();
      } catch (...) {
        abandon_capture();
        throw;
      }
      graph_.capture_end();
    });
  }

  void replay() override {
    graph_.replay();
    replayed_.record(c10::cuda::getCurrentCUDAStream(stream_.device_index()));
  }

 private:
  /// Takes the CUDA stream out of capture mode after an error. A failure here is ignored, since it
  /// only repeats that error.
  void abandon_capture() {
    try {
      graph_.capture_end();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  c10::cuda::CUDAStream stream_;
  at::cuda::CUDAGraph graph_;
  c10::Event replayed_{c10::kCUDA};
};

}  // namespace

std::string cuda_graph_obstacle() { return {}; }

std::unique_ptr<Graph> make_cuda_graph(c10::Device device) {
  return std::make_unique<CudaGraph>(device);
}

}  // namespace autotrainer
