#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "autotrainer/device/layout.h"
#include "autotrainer/plan/settings.h"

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

  /// Whatever settings run inside, the output is as the plain module's: in fp32 and contiguous.
  at::Tensor forward(const at::Tensor& input) const;
  at::Tensor operator()(const at::Tensor& input) const { return forward(input); }
  const Model* operator->() const { return this; }

  void train(bool on = true) const;
  void eval() const { train(false); }
  bool is_training() const;
  std::vector<at::Tensor> parameters() const;
  NamedTensors named_parameters() const;
  /// Parameters, then buffers.
  std::vector<at::Tensor> state() const;
  c10::Device device() const;

  /// The plain module, for torch::save and whatever else is not repeated here.
  const std::shared_ptr<torch::nn::Module>& ptr() const { return module_; }

  /// The same module under `settings`. Re-lays its weights if they ask for channels_last.
  Model with(const Settings& settings) const;
  /// The same module, trained on several ranks in this way.
  Model with(std::shared_ptr<Parallel> parallel) const;
  /// Null on one rank.
  const std::shared_ptr<Parallel>& parallel() const { return parallel_; }
  /// For trials: a forward pass that channels_last breaks throws, and the layout is not put back.
  Model without_fallback() const;

 private:
  at::Tensor forward_here(const at::Tensor& input) const;
  at::Tensor forward_in_any_layout(const at::Tensor& input) const;

  std::shared_ptr<torch::nn::Module> module_;
  Forward forward_;
  std::shared_ptr<Parallel> parallel_;
  Precision precision_ = Precision::fp32;
  bool relaid_ = false;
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
