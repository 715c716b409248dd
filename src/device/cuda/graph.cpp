// Captures and replays CUDA graphs. This file is compiled only in builds with CUDA.

#include "device/graph.h"

#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

namespace autotrainer {
namespace {

void order(c10::Stream first, c10::Stream then) {
  c10::Event done(c10::kCUDA);
  done.record(first);
  done.block(then);
}

/// Notes whether the host waits for the GPU, which torch's debug mode reports as a warning.
class WaitWatch final : public c10::WarningHandler {
 public:
  WaitWatch() {
    if (mode_ == c10::cuda::SyncDebugMode::L_DISABLED) {
      c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_WARN);
    }
  }
  WaitWatch(const WaitWatch&) = delete;
  WaitWatch& operator=(const WaitWatch&) = delete;
  ~WaitWatch() override { c10::cuda::warning_state().set_sync_debug_mode(mode_); }

  void process(const c10::Warning& warning) override {
    if (warning.msg().find("synchronizing CUDA operation") == std::string::npos) {
      outer_->process(warning);
    } else {
      has_waited_ = true;
    }
  }

  bool has_waited() const { return has_waited_; }

 private:
  c10::cuda::SyncDebugMode mode_ = c10::cuda::warning_state().get_sync_debug_mode();
  c10::WarningHandler* outer_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard installed_{this};
  bool has_waited_ = false;
};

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

  bool waits_in(const Work& work) override {
    WaitWatch watch;  // NOLINT(misc-const-correctness): torch's warnings change it.
    work();
    return watch.has_waited();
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
