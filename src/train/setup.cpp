#include "train/setup.h"

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/version.h>

#include <mutex>
#include <sstream>

#include "autotrainer/base/errors.h"
#include "autotrainer/device/accelerator.h"
#include "autotrainer/device/graph.h"
#include "autotrainer/system/interrupt.h"
#include "autotrainer/train/autotune.h"
#include "train/step_subject.h"

namespace autotrainer {
namespace {

std::mutex report_mutex;

Report& kept_report() {
  static Report report;
  return report;
}

void place(const Model& model, const Optimizer& optimizer, c10::Device device) {
  const auto tensors = model.state();
  if (device.is_cpu() || !std::ranges::all_of(tensors, &at::Tensor::is_cpu)) {
    return;
  }
  // LibTorch offers no way to move an arbitrary optimizer's state.
  require(optimizer.get().state().empty(),
          "The optimizer has state on the CPU, and the model would move to the GPU. Move the model "
          "there before its optimizer is made or loaded.");
  model.ptr()->to(device);
}

void describe(std::ostream& key, const at::Tensor& tensor) {
  if (tensor.defined()) {
    key << tensor.sizes() << tensor.dtype() << tensor.requires_grad() << ';';
  }
}

/// The module's class stands for its `forward`, and the callable's type for the loss.
std::string workload_key(const Model& model, const Optimizer& optimizer, const Loss& loss,
                         const Batch& example) {
  const auto& plain_optimizer = optimizer.get();
  std::ostringstream key;
  key << "C++ " << TORCH_VERSION << *model.ptr() << typeid(plain_optimizer).name()
      << loss.target_type().name();
  for (const auto& tensor : model.state()) {
    describe(key, tensor);
  }
  describe(key, example.data);
  describe(key, example.target);
  return key.str();
}

}  // namespace

Setup::Setup(Model model, Optimizer optimizer, const Request& request, bool verbose)
    : model_(std::move(model)),
      optimizer_(std::move(optimizer)),
      request_(request),
      job_(detect_job()),
      log_(verbose && job_.rank == 0),
      machine_(usable_machine()),
      device_(training_device(model_.named_parameters())) {
  validate(job_, request_);
  place(model_, optimizer_, device_);
  traits_ = inspect(model_.named_parameters(), device_);
  traits_.fusion_obstacle = optimizer_.fusion_obstacle();
  traits_.graph_obstacle = cuda_graph_obstacle();
}

void Setup::add_loader() {
  traits_.loader = LoaderTraits{};
  traits_.current.loader = {.native = true, .pin_memory = device_.is_cuda()};
}

Plan Setup::announce_plan() const {
  auto result = plan(machine_, job_, traits_, request_);
  announce(result, log_);
  return result;
}

Report Setup::search(const Loss& loss, const Batch& example, const TensorLoader* loader,
                     SearchOptions options) const {
  require(example.data.defined(), "The example batch is empty. Give one of the training batches.");
  options.workload = workload_key(model_, optimizer_, loss, example);
  const InterruptGuard interrupt;
  StepSubject subject(model_, optimizer_, loss, example, loader);
  auto report =
      search_cached(subject, search_space(machine_, job_, traits_, request_), options, log_);
  const std::scoped_lock lock(report_mutex);
  return kept_report() = std::move(report);
}

Report last_report() {
  const std::scoped_lock lock(report_mutex);
  return kept_report();
}

}  // namespace autotrainer
