#pragma once

// Runs one operator call both on torch's kernel and on ours, to time and check ours on a run's own
// operands. The run gets torch's result.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <deque>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "plan/technique.h"
#include "search/tuner/call_timings.h"
#include "speed/operator_call.h"

namespace autotrainer {

using CallResults = std::vector<at::Tensor>;

/// Returns the calls that have run both ways since this was last asked, on any thread.
__attribute__((visibility("default"))) std::vector<CallTiming> take_call_timings();

/// Returns whether this thread is running a call's spare, whose own calls must not be timed.
bool is_timing_a_call();

/// Arguments that a kernel may use without any effect on the real call.
class SpareArguments {
 public:
  explicit SpareArguments(Level level) : level_(level) {}

  at::Tensor of(const at::Tensor& tensor);
  at::Tensor of_written(const at::Tensor& tensor);
  /// Batch norm writes to optional vectors, though its schema does not say so.
  std::optional<at::Tensor> of(const std::optional<at::Tensor>& tensor);
  at::TensorList of(const at::TensorList& tensors);
  static std::optional<at::Generator> of(const std::optional<at::Generator>& generator);
  template <typename Other>
  static Other of(const Other& argument) {
    return argument;
  }

  template <typename Arg>
  std::decay_t<Arg> of_parameter(const std::decay_t<Arg>& argument) {
    if constexpr (std::is_same_v<Arg, at::Tensor&>) {
      return of_written(argument);
    } else {
      return of(argument);
    }
  }

  /// Returns a call's results with the gradients of these arguments, if any needs one.
  CallResults with_gradients(CallResults results) const;
  /// Returns each real vector that may have been written, paired with its spare.
  const std::vector<std::pair<at::Tensor, at::Tensor>>& vectors() const { return vectors_; }

 private:
  Level level_;
  CallResults leaves_;
  std::deque<CallResults> lists_;
  std::vector<std::pair<at::Tensor, at::Tensor>> vectors_;
};

inline CallResults tensors_of(const at::Tensor& result) { return {result}; }
template <typename... Tensors>
CallResults tensors_of(const std::tuple<Tensors...>& results) {
  return std::apply([](auto&... each) { return CallResults{each...}; }, results);
}

class TimedCall {
 public:
  /// Calls `start` once it has made its spare arguments, and then runs a kernel on them. Returns
  /// the results, or none if the kernel declines the call.
  using RunSpare = c10::function_ref<CallResults(SpareArguments&, c10::function_ref<void()> start)>;

  TimedCall(const Technique& technique, Level level, std::string kind, bool may_draw);

  /// Does the work that comes before the real call. At autograd's level that is all of it, as both
  /// kernels must run their backward passes too.
  void before_stock(RunSpare run_own, RunSpare run_stock);
  void after_stock(double seconds, const CallResults& expected);

 private:
  /// Returns false if the kernel declined the call, and so did nothing.
  bool time_own(RunSpare run_own);
  void time_both_graphs(RunSpare run_own, RunSpare run_stock);
  void compare_with(const CallResults& expected);

  CallTiming timing_;
  Level level_;
  bool must_be_exact_;
  bool may_draw_;
  bool is_of_known_kind_ = false;  ///< Whether it has run often enough on such calls in this step.
  SpareArguments spares_;
  CallResults own_;
};

}  // namespace autotrainer
