#pragma once

// The steps that come before training in C++: joining the job, placing the model and preparing it.

#include "autotrainer/parallel/group.h"
#include "autotrainer/plan/plan.h"
#include "autotrainer/search/batch_search.h"
#include "autotrainer/search/store.h"
#include "autotrainer/train/prepare.h"
#include "autotrainer/train/step.h"

namespace autotrainer {

inline constexpr const char* kEmptyExample =
    "The example batch is empty. Give one of the training batches.";

/// Auto-launches, joins the other ranks and moves the model, for work that precedes `prepare`. A
/// model that several ranks will shard is not moved, as it may not fit whole.
Group join_and_place(const Model& model, bool fsdp = false);

/// Returns the GPU behind a device, or no value for the CPU.
std::optional<Gpu> gpu_at(c10::Device device);

/// Names the program's own classes in a step, since C++ offers no way to find their members.
void name_own_classes(const Model& model, const Optimizer& optimizer, const Log& log);

/// Runs `prepare` with settings that it chose before, by a search or by rules as `options` say.
Prepared prepare_with(const Model& model, const Loader& loader, const Optimizer& optimizer,
                      const PrepareOptions& options, const Settings& settings);

/// Returns a test of whether a step in fp32, as a loop without autocast takes it, fits in memory
/// beside Adam's state.
FitsInMemory step_probe(const Model& model, const Loader& loader, const Loss& loss);

/// What `prepare`, `autotune` and `quick_optimize` share: joining the other ranks, placing the
/// model, probing, planning and spreading.
class Setup {
 public:
  /// With `auto_launch` and several GPUs it does not return, but reruns the program on each.
  Setup(const Model& model, const Optimizer& optimizer, const Request& request, bool verbose,
        bool auto_launch = false);

  c10::Device device() const { return device_; }
  const Request& request() const { return request_; }
  const Log& log() const { return log_; }
  const Group& group() const { return group_; }
  const Model& model() const { return model_; }
  const Optimizer& optimizer() const { return optimizer_; }

  /// Returns this rank's share of `loader`, on its device, and includes it in the plan.
  Loader add_loader(const Loader& loader);
  Plan plan() const;
  /// Returns settings from an earlier run, without the techniques that are ruled out now.
  Settings restricted(const Settings& stored) const {
    return request_.filter.restricted(stored, plan().settings);
  }

  /// Searches on the batches of `loader`, or without one on `example` alone. Under
  /// AUTOTRAINER_ONLY it measures nothing, and returns the plan's settings.
  Report search(const Loss& loss, const Batch& example, const Loader* loader,
                SearchOptions options) const;

  /// Spreads `model()` and `optimizer()` over the ranks as planned, ready for `settings`.
  void spread(const Settings& settings);

 private:
  std::string spread_obstacle() const;
  void place() const;

  Model model_;
  Optimizer optimizer_;
  Request request_;
  Group group_;
  Job job_;
  Log log_;
  Machine machine_;
  c10::Device device_;
  Traits traits_;
};

}  // namespace autotrainer
