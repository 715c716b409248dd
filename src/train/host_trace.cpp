// Hashes the operator calls of one thread, as torch's record functions report them.

#include "train/host_trace.h"

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/function.h>

#include <string_view>
#include <unordered_set>

namespace autotrainer {
namespace {

class HostTrace {
 public:
  explicit HostTrace(c10::Device device) : device_(device) {}

  void enter(const at::RecordFunction& call) {
    if (++depth_ == 1 && is_forward()) {
      add(call.name());
      for (const auto& input : call.inputs()) {
        input.visit([this](const c10::IValue& value) { return add_argument(value); });
      }
    }
  }

  void leave(const at::RecordFunction& call) {
    if (--depth_ == 0 && is_forward()) {
      for (const auto& output : call.outputs()) {
        output.visit([this](const c10::IValue& value) { return note_result(value); });
      }
    }
  }

  std::size_t hash() const { return hash_; }

 private:
  static bool is_forward() { return !torch::autograd::get_current_node(); }

  static bool has_memory(const c10::IValue& value) {
    return value.isTensor() && value.toTensor().has_storage();
  }

  void add(std::string_view bytes) {
    hash_ = c10::hash_combine(hash_, std::hash<std::string_view>()(bytes));
  }

  // These two return false, so that `visit` goes on into lists.
  bool add_argument(const c10::IValue& value) {
    if (has_memory(value)) {
      add_tensor(value.toTensor());
    } else if (value.isScalar() || value.isString()) {
      add(c10::str(value));
    }
    return false;
  }

  bool note_result(const c10::IValue& value) {
    if (has_memory(value)) {
      computed_.insert(value.toTensor().storage().data());
    }
    return false;
  }

  void add_tensor(const at::Tensor& tensor) {
    const auto& storage = tensor.storage();
    add(c10::str(tensor.sizes(), tensor.storage_offset()));
    if (computed_.contains(storage.data())) {
      return;
    }
    if (tensor.is_cpu() && !device_.is_cpu()) {
      add({static_cast<const char*>(storage.data()), storage.nbytes()});
    } else {
      add(c10::str(storage.data()));
    }
  }

  c10::Device device_;
  int depth_ = 0;  ///< What an operator calls in turn depends on its caches, and is left out.
  std::size_t hash_ = 0;
  std::unordered_set<const void*> computed_;
};

/// Observers are plain functions. Autograd's threads inherit them, and have no trace.
thread_local HostTrace* running_host_trace = nullptr;

std::unique_ptr<at::ObserverContext> enter_traced_call(const at::RecordFunction& call) {
  if (running_host_trace != nullptr) {
    running_host_trace->enter(call);
  }
  return nullptr;
}

void leave_traced_call(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (running_host_trace != nullptr) {
    running_host_trace->leave(call);
  }
}

}  // namespace

std::size_t host_trace_of(const std::function<void()>& work, c10::Device device) {
  HostTrace trace(device);
  const auto observer =
      at::addThreadLocalCallback(at::RecordFunctionCallback(enter_traced_call, leave_traced_call)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
  running_host_trace = &trace;
  const auto stop = c10::make_scope_exit([observer] {
    running_host_trace = nullptr;
    at::removeCallback(observer);
  });
  work();
  return trace.hash();
}

}  // namespace autotrainer
