// Times our kernel beside torch's on one call, compares their results, and keeps the findings.

#include "speed/timed_call.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>
#include <utility>

#include "autotrainer/base/clock.h"
#include "autotrainer/device/layout.h"
#include "base/text.h"
#include "speed/operator_call.h"

namespace autotrainer {
namespace {

std::mutex timings_mutex;

std::vector<CallTiming>& kept_timings() {
  static auto* timings = new std::vector<CallTiming>;
  return *timings;
}

/// Returns how our results differ from torch's, or an empty string.
std::string fault_in(const std::vector<at::Tensor>& own, const std::vector<at::Tensor>& expected,
                     bool must_be_exact) {
  constexpr double kRounding = 1e-3;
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
    if (must_be_exact && !own[i].equal(expected[i])) {
      return "a result differs from torch's";
    }
    // A small result, like the gradient of a bias before batch norm, may be all rounding.
    largest_norm = std::max(largest_norm, must_be_exact ? 0 : expected[i].norm().item<double>());
    const double error = must_be_exact ? 0 : (own[i] - expected[i]).norm().item<double>();
    largest_error = error <= largest_error ? largest_error : error;
  }
  const bool agrees = largest_error <= kRounding * largest_norm || !std::isfinite(largest_norm);
  return agrees ? ""
                : c10::str("a result differs from torch's by ", 100 * largest_error / largest_norm,
                           "%");
}

}  // namespace

std::vector<CallTiming> take_call_timings() {
  const std::scoped_lock lock(timings_mutex);
  return std::exchange(kept_timings(), {});
}

void add_size_class(std::string& kind, const at::Tensor& tensor) {
  const auto values = static_cast<std::uint64_t>(tensor.defined() ? tensor.numel() : 0);
  kind += " 2^" + std::to_string(std::bit_width(values));
}

at::Tensor spare_tensor(const at::Tensor& tensor) {
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options()).copy_(tensor);
}

at::Generator spare_generator(const std::optional<at::Generator>& generator) {
  auto real = generator && generator->defined() ? *generator : at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(real.mutex());
  return real.clone();
}

TimedCall::TimedCall(const Technique& technique, std::string kind)
    : timing_{.key = technique.key, .kind = std::move(kind)},
      must_be_exact_(technique.exactness == Exactness::bit_for_bit),
      began_(steady_seconds()) {}

void TimedCall::prepare(const std::function<void()>& make_spares) {
  constexpr std::size_t kMostCalls = 512;  // A long validation must not run twice to its end.
  constexpr int kCallsOfKind = 3;
  {
    const std::scoped_lock lock(timings_mutex);
    const auto& kept = kept_timings();
    if (kept.size() >= kMostCalls) {
      return;
    }
    is_of_known_kind_ = std::ranges::count_if(kept, [&](auto& other) {
                          return other.kind == timing_.kind && other.key == timing_.key;
                        }) >= kCallsOfKind;
  }
  if (is_of_known_kind_) {
    return;
  }
  try {
    const InsideKernel inside;
    make_spares();
    is_due_ = true;
  } catch (const std::exception&) {
    is_due_ = false;  // The call is invalid, or memory is short. Both are torch's to report.
  }
}

void TimedCall::time_own(const RunOwn& run_own) {
  const double began = steady_seconds();
  try {
    own_ = run_own();
  } catch (const std::exception& error) {
    timing_.fault = first_line(error.what());
  }
  timing_.own_seconds = steady_seconds() - began;
  is_due_ = false;
}

void TimedCall::before_stock(const RunOwn& run_own) {
  // The parity of the count's bits alternates without a period, which a step's calls would have.
  static std::atomic<unsigned> calls = 0;
  if (is_due_ && std::popcount(calls++) % 2 == 0) {
    time_own(run_own);
  }
  stock_began_ = steady_seconds();
}

void TimedCall::after_stock(const std::vector<at::Tensor>& expected, const RunOwn& run_own) {
  timing_.stock_seconds = steady_seconds() - stock_began_;
  if (is_due_) {
    time_own(run_own);
  }
  if (own_.empty() && timing_.fault.empty() && !is_of_known_kind_) {
    return;
  }
  try {
    const InsideKernel inside;
    timing_.fault = own_.empty() ? timing_.fault : fault_in(own_, expected, must_be_exact_);
  } catch (const std::exception& error) {
    timing_.fault = first_line(error.what());
  }
  timing_.extra_seconds = steady_seconds() - began_ - timing_.stock_seconds;
  const std::scoped_lock lock(timings_mutex);
  kept_timings().push_back(std::move(timing_));
}

}  // namespace autotrainer
