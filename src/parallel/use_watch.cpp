// Observes every torch operator through a RecordFunction callback, and reports those that are about
// to read a watched tensor.

#include "parallel/use_watch.h"

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <map>
#include <mutex>
#include <span>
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

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  Uses uses;
  {
    const std::scoped_lock lock(registry().mutex);
    find_uses(call.inputs(), uses);
  }
  for (const auto& [listener, positions] : uses) {
    const at::DisableRecordFunctionGuard unwatched;
    (*listener)(positions);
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

UseWatch::~UseWatch() {
  auto& [mutex, watched, observer] = registry();
  const std::scoped_lock lock(mutex);
  std::erase_if(watched, [&](auto& entry) { return entry.second.listener == &listener_; });
  if (watched.empty() && observer != 0) {
    at::removeCallback(std::exchange(observer, 0));
  }
}

}  // namespace autotrainer
