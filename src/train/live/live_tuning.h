#pragma once

// Connects a C++ program's steps with LiveRun, and carries out its orders.

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "autotrainer/train/enable.h"
#include "autotrainer/train/prepare.h"
#include "search/live/live_run.h"
#include "speed/kernel_scope.h"
#include "speed/step_hooks.h"
#include "train/live/live_model.h"

#pragma GCC visibility push(default)
namespace autotrainer {

class LiveTuning : public std::enable_shared_from_this<LiveTuning> {
 public:
  /// Hides the backward passes of this thread from the tuner while it lives, as they are no steps.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();
  };

  /// Ends the latest tuning, and begins one. It lasts until `finish`, or until no handle has it.
  static std::shared_ptr<LiveTuning> start(const EnableOptions& options, bool is_process_wide,
                                           Clock clock = steady_seconds);
  /// Returns the tuning that is under way, or null.
  static std::shared_ptr<LiveTuning> latest();
  /// Returns it only if `enable` began it.
  static std::shared_ptr<LiveTuning> enabled();

  LiveTuning(const EnableOptions& options, bool is_process_wide, Clock clock);
  LiveTuning(const LiveTuning&) = delete;
  LiveTuning& operator=(const LiveTuning&) = delete;
  ~LiveTuning() { finish(); }

  /// Returns handles whose calls and steps are tuned.
  PreparedStep adopt(const Model& model, const Optimizer& optimizer);
  Report report();
  void finish() noexcept;

  /// Called as a backward pass begins. Without an adopted optimizer, its end marks a step.
  void begin_backward();

 private:
  /// An adopted optimizer, or the backward passes that stand in for the program's.
  struct Stepper {
    SiteId site = 0;
    OptimizerStep step = {};  ///< It is empty for the optimizer's own.
    Settings applied = {};
    std::int64_t rest = 0;
    std::int64_t skipped = 0;
  };

  bool is_training_thread();
  SiteId add_site(SiteKind kind, const std::string& name, const std::string& key, Traits traits);
  void add_process(c10::Device device);
  Phase enter(Phase phase);
  at::Tensor forward(LiveModel& model, const at::Tensor& input);
  void step(Stepper& stepper, torch::optim::Optimizer& optimizer);
  void before_update(Stepper& stepper, torch::optim::Optimizer& optimizer);
  void end_backward(bool is_on_device);
  void end_step(Stepper& stepper);
  void follow_orders();
  void follow_process(const Orders& orders);
  void count_skipped();
  /// Runs work of ours. An error in it switches the site's techniques off, and ends nothing else.
  void contained(SiteId site, const std::function<void()>& work);

  std::recursive_mutex mutex_;
  Request request_;
  bool is_process_wide_;
  Log log_;
  LiveRun run_;
  int process_id_;
  std::thread::id thread_ = std::this_thread::get_id();
  c10::Device device_ = c10::kCPU;
  std::optional<SiteId> process_;
  Settings stock_backend_;
  Settings backend_;
  KernelSet kernels_;
  std::vector<std::weak_ptr<LiveModel>> models_;
  std::vector<std::shared_ptr<Stepper>> steppers_;
  std::shared_ptr<Stepper> backward_stepper_;
  std::uint64_t backward_callback_ = 0;
  bool has_optimizer_ = false;
  bool keeps_exact_ = false;
  std::atomic<bool> is_finished_ = false;
};

}  // namespace autotrainer
#pragma GCC visibility pop
