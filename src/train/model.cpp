// Runs a C++ module through its speed techniques and its parallel wrapper.

#include "autotrainer/train/model.h"

#include <torch/nn/module.h>

#include "base/errors.h"
#include "parallel/parallel.h"
#include "speed/step_hooks.h"

namespace autotrainer {

Model::Model(std::shared_ptr<torch::nn::Module> module, Forward forward)
    : module_(std::move(module)), plain_forward_(forward), forward_(std::move(forward)) {
  require(module_ && forward_, "The model is empty. Construct the module before passing it.");
}

at::Tensor Model::forward(const at::Tensor& input) const {
  return parallel_ ? parallel_->forward([&] { return forward_(input); }) : forward_(input);
}

Model Model::without_fallback() const {
  auto model = *this;
  model.falls_back_ = false;
  return model;
}

void Model::train(bool on) const { module_->train(on); }

bool Model::is_training() const { return module_->is_training(); }

std::vector<at::Tensor> Model::parameters() const { return module_->parameters(); }

NamedTensors Model::named_parameters() const { return module_->named_parameters().pairs(); }

std::vector<at::Tensor> Model::state() const {
  auto tensors = module_->parameters();
  const auto buffers = module_->buffers();
  tensors.insert(tensors.end(), buffers.begin(), buffers.end());
  return tensors;
}

c10::Device Model::device() const {
  const auto tensors = state();
  return tensors.empty() ? at::kCPU : tensors.front().device();
}

Model Model::with(const Settings& settings) const {
  auto model = *this;
  const ModelTarget target{
      .parameters = [module = module_] { return module->named_parameters().pairs(); },
      .buffers = [module = module_] { return module->buffers(); },
      .falls_back = falls_back_};
  model.forward_ = faster_forward(plain_forward_, target, settings);
  return model;
}

Model Model::with(std::shared_ptr<Parallel> parallel) const {
  auto model = *this;
  model.parallel_ = std::move(parallel);
  return model;
}

ModeGuard::ModeGuard(const Model& model) {
  for (const auto& module : model.ptr()->modules()) {
    flags_.emplace_back(module, module->is_training());
  }
}

ModeGuard::ModeGuard(const Model& model, bool training) : ModeGuard(model) {
  model.train(training);
}

ModeGuard::~ModeGuard() { restore(); }

void ModeGuard::restore() const {
  // `train` also sets a module's children; they come after it in the list.
  for (const auto& [module, training] : flags_) {
    module->train(training);
  }
}

}  // namespace autotrainer
