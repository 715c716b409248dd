// Implements what data-parallel and sharded training share: checking that the ranks have the same
// model, broadcasting its buffers and listing its parameters.

#include "parallel/parallel.h"

#include <torch/nn/module.h>

#include <sstream>
#include <unordered_set>

#include "autotrainer/base/peers.h"

namespace autotrainer {

Parallel::Parallel(std::shared_ptr<torch::nn::Module> module, Group group)
    : module_(std::move(module)), group_(std::move(group)) {
  std::ostringstream layout;
  for (const auto& tensors : {module_->named_parameters(), module_->named_buffers()}) {
    for (const auto& tensor : tensors) {
      layout << tensor.key() << ' ' << tensor->sizes() << ' ' << tensor->dtype()
             << (tensor->requires_grad() ? "\n" : " without gradient\n");
    }
  }
  require_same_model(group_.peers(), layout.str());
}

void Parallel::broadcast_buffers() { group_.broadcast(module_->buffers()); }

NamedTensors Parallel::distinct_parameters() const {
  auto parameters = module_->named_parameters().pairs();
  std::unordered_set<const void*> seen;
  std::erase_if(parameters, [&](const auto& entry) {
    return !seen.insert(entry.second.unsafeGetTensorImpl()).second;
  });
  return parameters;
}

}  // namespace autotrainer
