// Keeps each thread's kernels, and remembers them for the autograd nodes that the thread makes.
//
// Autograd numbers the nodes of each thread in turn, so a scope is recorded as a span of numbers.
// That costs the same for any model, leaves the graph untouched, and also covers the results that
// a model stores instead of returning.

#include "speed/kernel_scope.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <pthread.h>
#include <torch/csrc/autograd/function.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

namespace autotrainer {
namespace {

/// Consecutive autograd nodes of one thread, and the kernels that they were made under.
struct NodeSpan {
  std::uint64_t first = 0;
  KernelSet kernels = {};
  bool began_under_hooks = false;
};

/// The latest spans of all threads. The backward pass of an older one runs torch's own kernels.
class NodeSpans {
 public:
  /// Returns the only list. It is never destroyed, as other threads may train during the exit.
  static NodeSpans& instance() {
    static auto* spans = new NodeSpans;
    return *spans;
  }

  /// Records a span that ends with the latest node of this thread.
  void add(const NodeSpan& span) {
    const Position end(at::RecordFunction::currentThreadId(), at::sequence_number::peek());
    const std::scoped_lock lock(mutex_);
    if (by_end_.emplace(end, span).second) {
      oldest_first_.push_back(end);
    }
    if (oldest_first_.size() > kMostSpans) {
      by_end_.erase(oldest_first_.front());
      oldest_first_.pop_front();
    }
  }

  std::optional<NodeSpan> find(const torch::autograd::Node& node) {
    const std::scoped_lock lock(mutex_);
    const auto next = by_end_.upper_bound({node.thread_id(), node.sequence_nr()});
    const bool holds_it = next != by_end_.end() && next->first.first == node.thread_id() &&
                          next->second.first <= node.sequence_nr();
    return holds_it ? std::optional(next->second) : std::nullopt;
  }

 private:
  using Position = std::pair<std::uint64_t, std::uint64_t>;  // A thread, and a node's number.
  static constexpr std::size_t kMostSpans = 16384;

  NodeSpans() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  std::mutex mutex_;
  std::map<Position, NodeSpan> by_end_;
  std::deque<Position> oldest_first_;
};

thread_local NodeSpan open_span;
std::atomic<const KernelSet*> kernels_everywhere = nullptr;
std::atomic<std::uint64_t> timed_where_in_force = 0;

/// Returns whether hooks handle saved tensors, as they do in both passes of a checkpointed region.
bool has_saved_tensor_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

/// Ends this thread's span of nodes, and begins one under other kernels.
void begin_span(KernelSet kernels) {
  const auto next = at::sequence_number::peek();
  if (!open_span.kernels.empty() && open_span.first < next) {
    NodeSpans::instance().add(open_span);
  }
  open_span = {.first = next, .kernels = kernels, .began_under_hooks = has_saved_tensor_hooks()};
}

/// Returns the kernels of the node whose backward pass this thread is running, if any.
KernelSet kernels_of_current_node(bool has_node) {
  const auto node = torch::autograd::get_current_node();
  auto span = node ? NodeSpans::instance().find(*node) : std::nullopt;
  // A checkpoint around the model recomputes its whole region beneath one of the model's nodes.
  // That may include other models, and the prepared one will enter its scope again by itself.
  if (!span || (span->began_under_hooks && has_saved_tensor_hooks())) {
    return {};
  }
  if (has_node) {  // A reentrant checkpoint, or a second derivative, will run that node as well.
    span->first = at::sequence_number::peek() - 1;
    NodeSpans::instance().add(*span);
  }
  return span->kernels;
}

}  // namespace

KernelSet KernelSet::with(const KernelSet& other) const {
  return {.bits = bits | other.bits,
          .is_quiet = is_quiet || other.is_quiet,
          .timed = timed | other.timed,
          .choices = other.choices != nullptr ? other.choices : choices};
}

void set_kernels_everywhere(KernelSet kernels) {
  // Another thread may still be reading an earlier set, so none is ever freed.
  static auto* const all = [] {
    pthread_atfork(nullptr, nullptr, [] { kernels_everywhere = nullptr; });
    return new std::set<KernelSet>;
  }();
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  kernels_everywhere = kernels.empty() ? nullptr : &*all->insert(kernels).first;
}

void time_kernels_in_force(std::uint64_t bits) { timed_where_in_force = bits; }

KernelScope::KernelScope(KernelSet kernels) : outer_(open_span.kernels) {
  begin_span(outer_.with(kernels));
}

KernelScope::~KernelScope() { begin_span(outer_); }

KernelSet kernels_in_force(bool has_node) {
  const auto scoped =
      open_span.kernels.empty() ? kernels_of_current_node(has_node) : open_span.kernels;
  const auto* everywhere = kernels_everywhere.load();
  auto kernels = everywhere == nullptr ? scoped : everywhere->with(scoped);
  kernels.timed |= kernels.bits & timed_where_in_force;
  return kernels;
}

}  // namespace autotrainer
