// Observes every torch operator through a RecordFunction callback, and reports those that are about
// to read a watched tensor.

#include "parallel/use_watch.h"

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string_view>
#include <unordered_map>

namespace autotrainer {
namespace {

struct Watched {
  const UseWatch::Listener* listener;
  std::size_t position;
};

using Uses = std::map<const UseWatch::Listener*, std::vector<std::size_t>>;

// The observer is a plain function, so the table of watched tensors is global.
struct Registry {
  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, Watched> watched;
  at::CallbackHandle observer = 0;
};

Registry& registry() {
  static Registry all;
  return all;
}

void find_uses(std::span<const c10::IValue> arguments, Uses& uses) {
  const auto& watched = registry().watched;
  for (const auto& argument : arguments) {
    if (argument.isList()) {
      find_uses(argument.toListRef(), uses);
    } else if (argument.isTensor() && argument.toTensor().has_storage()) {
      const auto found = watched.find(argument.toTensor().storage().unsafeGetStorageImpl());
      if (found != watched.end()) {
        uses[found->second.listener].push_back(found->second.position);
      }
    }
  }
}

/// Returns whether an operator changes the values of its first argument.
bool writes_in_place(std::string_view name) {
  static const std::set<std::string_view> keep_values = {
      "aten::as_strided_", "aten::detach_", "aten::requires_grad_", "aten::resize_",   "aten::set_",
      "aten::squeeze_",    "aten::t_",      "aten::transpose_",     "aten::unsqueeze_"};
  return name.ends_with('_') && !name.ends_with("__") && !keep_values.contains(name);
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  Uses uses;
  Uses writes;
  {
    const std::scoped_lock lock(registry().mutex);
    find_uses(call.inputs(), uses);
    if (!uses.empty() && writes_in_place(call.name())) {
      find_uses(call.inputs().slice(0, 1), writes);
    }
  }
  for (const auto& [listener, positions] : uses) {
    const at::DisableRecordFunctionGuard unwatched;
    (*listener)(positions, writes.contains(listener));
  }
  return nullptr;
}

}  // namespace

UseWatch::UseWatch(const std::vector<at::Tensor>& tensors, Listener listener)
    : listener_(std::move(listener)) {
  auto& [mutex, watched, observer] = registry();
  const std::scoped_lock lock(mutex);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    watched[tensors[i].storage().unsafeGetStorageImpl()] = {.listener = &listener_, .position = i};
  }
  if (observer == 0) {
    observer = at::addGlobalCallback(at::RecordFunctionCallback(before_operator)
                                         .needsInputs(true)
                                         .scopes({at::RecordScope::FUNCTION}));
  }
}

bool UseWatch::covers(const at::Tensor& tensor) {
  auto& [mutex, watched, observer] = registry();
  const std::scoped_lock lock(mutex);
  return watched.contains(tensor.storage().unsafeGetStorageImpl());
}

UseWatch::~UseWatch() {
  auto& [mutex, watched, observer] = registry();
  const std::scoped_lock lock(mutex);
  std::erase_if(watched, [&](auto& entry) { return entry.second.listener == &listener_; });
  if (watched.empty() && observer != 0) {
    at::removeCallback(std::exchange(observer, 0));
  }
}

}  // namespace autotrainer
