#pragma once

// The handle through which C++ programs give us a model, and guards for its training mode.

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "autotrainer/device/layout.h"
#include "autotrainer/plan/settings.h"

#pragma GCC visibility push(default)
namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace autotrainer {

class Parallel;

/// A handle on a module and its `forward`, which torch::nn::Module itself does not declare. It is
/// made from any module holder or shared pointer, and used as one: `model->forward(x)`.
class Model {
 public:
  using Forward = std::function<at::Tensor(const at::Tensor&)>;

  Model(std::shared_ptr<torch::nn::Module> module, Forward forward);

  template <typename Module>
  Model(const std::shared_ptr<Module>& module)
      : Model(module, [module](const at::Tensor& input) { return module->forward(input); }) {}

  template <typename Holder>
    requires requires(const Holder& holder) { holder.ptr(); }
  Model(const Holder& holder) : Model(holder.ptr()) {}

  /// Runs the model. Under any settings the output is in fp32 and contiguous, as the module's is.
  at::Tensor forward(const at::Tensor& input) const;
  at::Tensor operator()(const at::Tensor& input) const { return forward(input); }
  const Model* operator->() const { return this; }

  void train(bool on = true) const;
  void eval() const { train(false); }
  bool is_training() const;
  std::vector<at::Tensor> parameters() const;
  NamedTensors named_parameters() const;
  /// Returns the parameters, then the buffers.
  std::vector<at::Tensor> state() const;
  c10::Device device() const;

  /// Returns the plain module, for torch::save and whatever else is not repeated here.
  const std::shared_ptr<torch::nn::Module>& ptr() const { return module_; }

  /// Returns the same module under `settings`. For channels_last, its weights change layout.
  Model with(const Settings& settings) const;
  /// Returns the same module, trained on several ranks in this way.
  Model with(std::shared_ptr<Parallel> parallel) const;
  /// Returns how the model is spread over the ranks, or null on one rank.
  const std::shared_ptr<Parallel>& parallel() const { return parallel_; }
  /// Returns a handle for trials: techniques applied to it throw where they would fall back.
  Model without_fallback() const;

 private:
  std::shared_ptr<torch::nn::Module> module_;
  Forward plain_forward_;
  Forward forward_;  ///< `plain_forward_` inside the techniques that are on.
  std::shared_ptr<Parallel> parallel_;
  bool falls_back_ = true;
};

/// Puts every submodule in one mode while it lives, then gives each its own flag back.
class ModeGuard {
 public:
  ModeGuard(const Model& model, bool training);
  /// Sets no mode, and only gives the flags back.
  explicit ModeGuard(const Model& model);
  ModeGuard(const ModeGuard&) = delete;
  ModeGuard& operator=(const ModeGuard&) = delete;
  ~ModeGuard();

  /// Gives the flags back now, and again at the end.
  void restore() const;

 private:
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> flags_;
};

inline ModeGuard eval_mode(const Model& model) { return {model, false}; }
inline ModeGuard train_mode(const Model& model) { return {model, true}; }

}  // namespace autotrainer
#pragma GCC visibility pop
