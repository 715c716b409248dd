// Times our kernel beside torch's on one call, compares their results, and keeps the findings.

#include "speed/timed_call.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "autotrainer/base/clock.h"
#include "autotrainer/device/layout.h"
#include "base/text.h"
#include "kernels/operands.h"

namespace autotrainer {
namespace {

std::mutex timings_mutex;
thread_local bool is_running_spare = false;

std::vector<CallTiming>& kept_timings() {
  static auto* timings = new std::vector<CallTiming>;
  return *timings;
}

/// Returns the norms of torch's result and of its distance from ours, which has the same layout.
kernels::Distance distance_from(const at::Tensor& expected, const at::Tensor& own) {
  if (kernels::are_fp32(own) && own.is_non_overlapping_and_dense() &&
      expected.is_non_overlapping_and_dense()) {
    return kernels::distance_between(kernels::floats_of(expected), kernels::floats_of(own),
                                     own.numel());
  }
  const auto wide = expected.to(at::kFloat);
  return {.norm = wide.norm().item<double>(), .error = (wide - own).norm().item<double>()};
}

/// Returns how our results differ from torch's, or an empty string.
std::string fault_in(const CallResults& own, const CallResults& expected, bool must_be_exact) {
  double largest_norm = 0;
  double largest_error = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    // torch may compute a gradient that was not asked for.
    if (!own[i].defined() || !expected[i].defined()) {
      continue;
    }
    if (own[i].sizes() != expected[i].sizes() || own[i].dtype() != expected[i].dtype() ||
        !same_order_in_memory(own[i], expected[i])) {
      return "a result has another shape, type or layout than torch's";
    }
    if (must_be_exact || !own[i].is_floating_point()) {
      if (!own[i].equal(expected[i]) && !own[i].allclose(expected[i], 0, 0, /*equal_nan=*/true)) {
        return "a result differs from torch's";
      }
      continue;
    }
    // A small result, like the gradient of a bias before batch norm, may be all rounding.
    const auto [norm, error] = distance_from(expected[i], own[i]);
    const double rounding = own[i].scalar_type() == at::kBFloat16 ? 1e-2 : 1e-3;
    if (!std::isfinite(norm)) {
      return "";
    }
    if (std::isnan(error)) {
      return "a result holds NaN where torch's does not";
    }
    largest_norm = std::max(largest_norm, norm);
    largest_error = std::max(largest_error, error / rounding);
  }
  return largest_error <= largest_norm ? "" : "a result differs from torch's by more than rounding";
}

at::Generator copy_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

/// Returns the seconds from the start that `run` announces to its end.
double seconds_of(TimedCall::RunSpare run, SpareArguments& spares, CallResults& results) {
  const bool was_running = std::exchange(is_running_spare, true);
  const auto restore = c10::make_scope_exit([&] { is_running_spare = was_running; });
  double began = 0;
  results = spares.with_gradients(run(spares, [&] { began = steady_seconds(); }));
  return steady_seconds() - began;
}

}  // namespace

std::vector<CallTiming> take_call_timings() {
  const std::scoped_lock lock(timings_mutex);
  return std::exchange(kept_timings(), {});
}

bool is_timing_a_call() { return is_running_spare; }

at::Tensor SpareArguments::of(const at::Tensor& tensor) {
  const bool is_source = level_ == Level::autograd && tensor.defined() && tensor.requires_grad();
  return is_source ? leaves_.emplace_back(tensor.detach().requires_grad_()) : tensor;
}

at::Tensor SpareArguments::of_written(const at::Tensor& tensor) {
  std::optional<InsideKernel> inside;
  if (level_ == Level::backend) {
    inside.emplace();
  }
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options()).copy_(of(tensor));
}

std::optional<at::Tensor> SpareArguments::of(const std::optional<at::Tensor>& tensor) {
  if (!tensor || !tensor->defined()) {
    return tensor;
  }
  const bool may_be_written = level_ == Level::backend && tensor->dim() == 1;
  return may_be_written ? vectors_.emplace_back(*tensor, of_written(*tensor)).second : of(*tensor);
}

at::TensorList SpareArguments::of(const at::TensorList& tensors) {
  auto& list = lists_.emplace_back();
  for (const auto& tensor : tensors) {
    list.push_back(of(tensor));
  }
  return list;
}

std::optional<at::Generator> SpareArguments::of(const std::optional<at::Generator>& generator) {
  return copy_of(generator && generator->defined() ? *generator
                                                   : at::detail::getDefaultCPUGenerator());
}

CallResults SpareArguments::with_gradients(CallResults results) const {
  CallResults ends;
  CallResults slopes;
  for (auto& result : results) {
    if (level_ == Level::autograd && result.requires_grad() && result.grad_fn()) {
      ends.push_back(result);
      slopes.push_back(result = result.detach());
    }
  }
  if (!ends.empty()) {
    for (const auto& gradient :
         torch::autograd::grad(ends, leaves_, slopes, /*retain_graph=*/false,
                               /*create_graph=*/false, /*allow_unused=*/true)) {
      // Autograd itself gives no promise about the layout of a gradient.
      results.push_back(gradient.defined() ? gradient.contiguous() : gradient);
    }
  }
  return results;
}

TimedCall::TimedCall(const Technique& technique, Level level, std::string kind, bool may_draw)
    : timing_{.key = technique.key, .kind = std::move(kind)},
      level_(level),
      must_be_exact_(technique.exactness == Exactness::bit_for_bit),
      may_draw_(may_draw),
      spares_(level) {}

void TimedCall::before_stock(RunSpare run_own, RunSpare run_stock) {
  constexpr std::size_t kMostCalls = 4096;  // A long validation must not run twice to its end.
  constexpr int kCallsOfKind = 3;
  constexpr double kSecondsOfKind = 1e-3;
  const double began = steady_seconds();
  {
    const std::scoped_lock lock(timings_mutex);
    if (kept_timings().size() >= kMostCalls) {
      return;
    }
    int calls = 0;
    double seconds = 0;
    for (const auto& other : kept_timings()) {
      calls += other.kind == timing_.kind ? 1 : 0;
      seconds += other.kind == timing_.kind ? other.stock_seconds : 0;
    }
    is_of_known_kind_ = calls >= kCallsOfKind || seconds >= kSecondsOfKind;
  }
  if (!is_of_known_kind_ && level_ == Level::backend) {
    time_own(run_own);
  } else if (!is_of_known_kind_) {
    time_both_graphs(run_own, run_stock);
  }
  timing_.extra_seconds = steady_seconds() - began;
}

bool TimedCall::time_own(RunSpare run_own) {
  try {
    timing_.own_seconds = seconds_of(run_own, spares_, own_);
    return !own_.empty();
  } catch (const c10::OutOfMemoryError&) {
    own_.clear();  // That is torch's to report, if its own kernel lacks the memory too.
  } catch (const std::exception& error) {
    timing_.fault = first_line(error.what());
  }
  return true;
}

void TimedCall::time_both_graphs(RunSpare run_own, RunSpare run_stock) {
  auto generator = at::detail::getDefaultCPUGenerator();
  const auto state = copy_of(generator).get_state();
  const auto rewind = [&] {
    if (!may_draw_) {
      return at::Tensor();  // Any numbers that were drawn meanwhile are another thread's.
    }
    const std::scoped_lock lock(generator.mutex());
    auto reached = generator.get_state();
    generator.set_state(state);
    return reached;
  };
  if (!time_own(run_own)) {
    return;
  }
  const auto reached = rewind();
  if (own_.empty() && timing_.fault.empty()) {
    return;
  }
  own_.push_back(reached);
  try {
    SpareArguments spares(level_);
    CallResults expected;
    timing_.stock_seconds = seconds_of(run_stock, spares, expected);
    expected.push_back(rewind());
    compare_with(expected);
  } catch (const std::exception&) {
    rewind();  // The real call will raise this error, or autograd cannot run from here.
    own_.clear();
    timing_.fault.clear();
  }
}

void TimedCall::compare_with(const CallResults& expected) {
  if (!timing_.fault.empty()) {
    return;
  }
  const InsideKernel inside;
  // These are compared together, since a running mean of centred values is all rounding.
  CallResults reals;
  CallResults spares;
  for (const auto& [real, spare] : spares_.vectors()) {
    reals.push_back(real);
    spares.push_back(spare);
  }
  timing_.fault =
      first_of({fault_in(own_, expected, must_be_exact_), fault_in(spares, reals, must_be_exact_)});
}

void TimedCall::after_stock(double seconds, const CallResults& expected) {
  if (own_.empty() && timing_.fault.empty() && !is_of_known_kind_) {
    return;
  }
  const double began = steady_seconds();
  if (level_ == Level::backend) {
    timing_.stock_seconds = seconds;
    try {
      if (!own_.empty()) {
        compare_with(expected);
      }
    } catch (const std::exception& error) {
      timing_.fault = first_line(error.what());
    }
  }
  timing_.extra_seconds += steady_seconds() - began;
  const std::scoped_lock lock(timings_mutex);
  auto& kept = kept_timings();
  if (level_ == Level::autograd && is_of_known_kind_) {  // The real call has no backward pass yet.
    const auto like = std::ranges::find(kept, timing_.kind, &CallTiming::kind);
    timing_.stock_seconds = like != kept.end() ? like->stock_seconds : 0;
  }
  kept.push_back(std::move(timing_));
}

}  // namespace autotrainer
