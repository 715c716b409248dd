// Implements what data-parallel and sharded training share: checking that the ranks have the same
// model, broadcasting its buffers and listing its parameters.

#include "parallel/parallel.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/module.h>

#include <sstream>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <unordered_set>

#include "autotrainer/base/peers.h"

namespace autotrainer {

RankLink link_of(const Group& group) {
  const auto store = group.handle()->getStore();
  const auto post = [store](const std::string& key, const std::string& text) {
    try {
      store->set(key, text);
    } catch (const c10::DistError&) {
      return;  // Rank 0 has left with the store, so nobody would read this.
    }
  };
  const auto read = [store](const std::string& key) -> std::optional<std::string> {
    try {
      return store->check({key}) ? std::optional(store->get_to_str(key)) : std::nullopt;
    } catch (const c10::DistError&) {
      return "";
    }
  };
  return {.peers = group.peers(),
          .mailbox = {.post = post, .read = read},
          .log = log_of_rank(group.rank(), true)};
}

RandomStates random_states() {
  return {{"torch", std::to_string(at::detail::getDefaultCPUGenerator().current_seed())}};
}

Parallel::Parallel(std::shared_ptr<torch::nn::Module> module, Group group)
    : module_(std::move(module)), group_(std::move(group)), log_(log_of_rank(group_.rank(), true)) {
  require_same_module();
}

void Parallel::name_shared_generators() {
  if (!std::exchange(has_compared_generators_, true)) {
    autotrainer::name_shared_generators(group_.peers(), random_states(), log_);
  }
}

void Parallel::require_same_module() const {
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
