#pragma once

// Runs one operator call both on torch's kernel and on ours, to time and check ours on a run's own
// operands. The run gets torch's result.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "plan/technique.h"
#include "search/tuner/call_timings.h"

namespace autotrainer {

/// Returns the calls that have run both ways since this was last asked, on any thread.
__attribute__((visibility("default"))) std::vector<CallTiming> take_call_timings();

void add_size_class(std::string& kind, const at::Tensor& tensor);
template <typename Other>
void add_size_class(std::string& /*kind*/, const Other& /*argument*/) {}

/// Returns a name that calls of one operator share if their tensors are of about the same sizes.
template <typename... Args>
std::string kind_of_call(std::string operator_name, const Args&... args) {
  (add_size_class(operator_name, args), ...);
  return operator_name;
}

at::Tensor spare_tensor(const at::Tensor& tensor);
at::Generator spare_generator(const std::optional<at::Generator>& generator);

/// Returns an argument that our kernel may use without any effect on the real call.
template <typename Arg>
std::decay_t<Arg> spare_of(const Arg& argument) {
  if constexpr (std::is_same_v<Arg, at::Tensor&>) {
    return spare_tensor(argument);
  } else if constexpr (std::is_same_v<std::decay_t<Arg>, std::optional<at::Generator>>) {
    return spare_generator(argument);
  } else {
    return argument;
  }
}

inline std::vector<at::Tensor> tensors_of(const at::Tensor& result) { return {result}; }
template <typename... Tensors>
std::vector<at::Tensor> tensors_of(const std::tuple<Tensors...>& results) {
  return std::apply([](auto&... each) { return std::vector<at::Tensor>{each...}; }, results);
}

class TimedCall {
 public:
  /// Runs our kernel, and returns its results, or none if it declines the call.
  using RunOwn = std::function<std::vector<at::Tensor>()>;

  TimedCall(const Technique& technique, std::string kind);

  /// Makes the spare arguments. If that fails, only torch's kernel runs.
  void prepare(const std::function<void()>& make_spares);
  // Whichever kernel runs second finds warmer caches, so ours runs in each of these in turn.
  void before_stock(const RunOwn& run_own);
  void after_stock(const std::vector<at::Tensor>& expected, const RunOwn& run_own);

 private:
  void time_own(const RunOwn& run_own);

  CallTiming timing_;
  bool must_be_exact_;
  bool is_due_ = false;            ///< Whether our kernel has yet to run.
  bool is_of_known_kind_ = false;  ///< Whether it has run often enough on such calls in this step.
  double began_;
  double stock_began_ = 0;
  std::vector<at::Tensor> own_;
};

}  // namespace autotrainer
