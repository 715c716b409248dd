// Saves and restores all that a trial of a C++ model can change.

#include "train/undo.h"

#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <sstream>

#include "autotrainer/base/log.h"
#include "speed/fused_update.h"

namespace autotrainer {
namespace {

std::vector<at::Tensor> all_tensors(const Model& model, const Optimizer& optimizer) {
  auto tensors = model.state();
  const auto parameters = optimizer.parameters();
  tensors.insert(tensors.end(), parameters.begin(), parameters.end());
  return tensors;
}

}  // namespace

/// Holds an optimizer's state aside, and lends it a copy for trials.
class Undo::OptimizerState {
 public:
  explicit OptimizerState(torch::optim::Optimizer& optimizer) : optimizer_(optimizer) {
    // SGD and Adam are as fast from no state. Others may need theirs, or keep more in members.
    if (!FusedUpdate::supports(optimizer)) {
      torch::serialize::OutputArchive archive;
      optimizer.save(archive);
      std::ostringstream bytes;
      archive.save_to(bytes);
      archive_ = bytes.str();
    }
    own_.swap(optimizer.state());
  }
  OptimizerState(const OptimizerState&) = delete;
  OptimizerState& operator=(const OptimizerState&) = delete;
  ~OptimizerState() { own_.swap(optimizer_.state()); }

  void reset() const {
    optimizer_.state().clear();
    if (!archive_.empty()) {
      torch::serialize::InputArchive archive;
      archive.load_from(archive_.data(), archive_.size());
      optimizer_.load(archive);
    }
  }

 private:
  torch::optim::Optimizer& optimizer_;
  std::remove_reference_t<decltype(optimizer_.state())> own_;
  std::string archive_;
};

Undo::Undo(const Model& model) : tensors_(model.state()), modes_(model) {
  tensors_.set_gradients_aside();
}

Undo::Undo(const Model& model, const Optimizer& optimizer)
    : tensors_(all_tensors(model, optimizer)),
      modes_(model),
      optimizer_(std::make_unique<OptimizerState>(optimizer)) {
  optimizer_->reset();
  tensors_.set_gradients_aside();
}

Undo::~Undo() {
  try {
    restore();
  } catch (const std::exception& error) {  // A failed device refuses every copy.
    Log().warn(std::string("the model could not be restored after a trial: ") + error.what());
  }
}

void Undo::restore() const {
  apply_backend(backend_);
  set_prepared_precision(precision_);
  modes_.restore();
  tensors_.restore();
  if (optimizer_) {
    optimizer_->reset();
  }
}

}  // namespace autotrainer
