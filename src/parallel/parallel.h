#pragma once

// The interface that DDP and sharding share, through which a C++ step reaches other ranks.

#include <functional>
#include <memory>

#include "autotrainer/device/layout.h"
#include "autotrainer/parallel/group.h"
#include "plan/drift.h"

#pragma GCC visibility push(default)
namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace autotrainer {

/// Returns the ways in which the checks of `plan/drift.h` reach this group's ranks.
RankLink link_of(const Group& group);
/// Returns the seed of torch's random generator.
RandomStates random_states();

/// This is the base class of the strategies that train one module on several ranks. After
/// `backward` on what `forward` returned, the parameters' gradients are the mean over the ranks.
class Parallel {
 public:
  using Pass = std::function<at::Tensor()>;

  /// Checks that every rank has the same module.
  Parallel(std::shared_ptr<torch::nn::Module> module, Group group);
  Parallel(const Parallel&) = delete;
  Parallel& operator=(const Parallel&) = delete;
  virtual ~Parallel() = default;

  /// Runs `pass`, which calls the module's own forward.
  virtual at::Tensor forward(const Pass& pass) = 0;

  /// Sets whether the gradients of new forward passes may stay on their rank, unaveraged.
  void defer_reduction(bool on) { deferred_ = on; }
  bool defers_reduction() const { return deferred_; }
  /// Averages any gradients whose reduction was deferred, so that they can be used.
  virtual void finish_reduction() {}
  /// Hears that the optimizer has stepped.
  virtual void after_step() {}

  /// Returns whether each rank holds only a shard of each parameter and gradient.
  virtual bool is_sharded() const { return false; }

  /// Gives every rank rank 0's buffers.
  virtual void broadcast_buffers();

  const Group& group() const { return group_; }
  /// Sets the log that hears where the ranks differ from one process.
  void log_to(Log log) { log_ = std::move(log); }

 protected:
  /// Throws on every rank unless all have the same module.
  void require_same_module() const;
  /// Says, the first time, whether the ranks draw the same random numbers. All ranks must call it.
  void name_shared_generators();
  const Log& log() const { return log_; }
  const torch::nn::Module& module() const { return *module_; }
  /// Returns each parameter once, even if it is registered under several names.
  NamedTensors distinct_parameters() const;

 private:
  std::shared_ptr<torch::nn::Module> module_;
  Group group_;
  Log log_;
  bool deferred_ = false;
  bool has_compared_generators_ = false;
};

}  // namespace autotrainer
#pragma GCC visibility pop
