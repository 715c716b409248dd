#pragma once

// The bottleneck and throughput monitors. They only observe, and make the host wait for a GPU only
// when they are asked for figures.

#include <deque>
#include <optional>
#include <string>

#include "autotrainer/base/log.h"
#include "autotrainer/device/stopwatch.h"
#include "autotrainer/monitor/pace.h"

namespace autotrainer {

/// Times the turns of a loop. All that lies between one turn's end and the next one's step counts
/// as waiting for data, since a range-for fetches its batch where no block can enclose it.
class LoopTimer {
 public:
  /// The step lasts while it lives.
  class Step {
   public:
    explicit Step(LoopTimer& timer) : timer_(timer) { timer.begin_step(); }
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() { timer_.end_step(); }

   private:
    LoopTimer& timer_;
  };

  explicit LoopTimer(const WindowOptions& options) : pace_(options) {}

  Step step_time() { return Step(*this); }
  void begin_step();
  void end_step();
  /// Without it, the first turn begins with its step.
  void begin_turn();
  bool should_report() const { return pace_.is_due(turns_); }

 protected:
  void end_turn(std::int64_t samples);
  /// With every turn so far.
  const Pace& pace();
  c10::Device device() const { return device_; }

 private:
  struct Turn {
    std::optional<Mark> begin = {};
    std::vector<Mark> steps = {};  ///< A start and an end for each, as under accumulation.
    std::optional<Mark> end = {};
    std::int64_t samples = 0;
  };

  void settle(bool wait);

  Pace pace_;
  c10::Device device_ = c10::kCPU;
  std::int64_t turns_ = 0;
  Turn current_;
  std::deque<Turn> unsettled_;
};

class BottleneckMonitor : public LoopTimer {
 public:
  explicit BottleneckMonitor(const WindowOptions& options = {}) : LoopTimer(options) {}

  void tick() { end_turn(0); }
  BottleneckStats stats() { return pace().bottleneck(); }
  /// Logs and returns the text; nothing until the warm-up is over.
  std::optional<std::string> report(const Log& log = Log());
};

struct ThroughputOptions {
  std::optional<std::int64_t> batch_size = {};
  std::optional<double> model_flops = {};  ///< For one sample, forward and backward.
  WindowOptions window = {};
};

class ThroughputMonitor : public LoopTimer {
 public:
  explicit ThroughputMonitor(const ThroughputOptions& options = {});

  void tick(std::optional<std::int64_t> batch_size = {});
  ThroughputStats stats();
  std::optional<std::string> report(const Log& log = Log());

  /// By default NVML's name for the device in use, from which the peak is looked up.
  std::optional<std::string> gpu_name;

 private:
  ThroughputOptions options_;
};

}  // namespace autotrainer
