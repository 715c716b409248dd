#pragma once

// Puts kernels of ours in the way of one of torch's operators.
//
// They sit at the dispatch key BackendSelect, just above the back ends. There they displace no
// other kernel, and autograd, autocast, functorch and dispatch modes have all had their turn. The
// entry is made once and never removed. The dispatcher skips it until it is complete, so making it
// is safe while other threads run the operator.

#include <torch/library.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "kernels/attempt.h"
#include "speed/kernel_registry.h"
#include "speed/operator_call.h"
#include "speed/timed_call.h"

namespace autotrainer {

template <typename Operator, typename Schema = typename Operator::schema>
class ReplacedOperator;

/// The kernels that techniques offer for one operator, which is a struct of `at::_ops`.
template <typename Operator, typename Result, typename... Args>
class ReplacedOperator<Operator, Result(Args...)> {
 public:
  /// A kernel takes the operator's arguments, with plain integers for symbolic ones.
  using Kernel = Attempt<Result> (*)(typename c10::remove_symint<Args>::type...);

  static std::string name() {
    const std::string overload = Operator::overload_name;
    return Operator::name + (overload.empty() ? "" : "." + overload);
  }

  static void add(const KernelOwner& owner, Kernel kernel) {
    offers().push_back({.owner = owner, .kernel = kernel});
    std::ranges::sort(offers(), {}, [](const Offer& each) { return each.owner.technique->order; });
  }

  static void intercept() {
    static std::once_flag once;
    std::call_once(once, [] {
      // The library is never destroyed, since at exit the dispatcher may be gone.
      static auto* library = new torch::Library(
          torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
      library->impl(name().c_str(), TORCH_FN(dispatch));
    });
  }

 private:
  struct Offer {
    KernelOwner owner;
    Kernel kernel;
  };

  static std::vector<Offer>& offers() {
    static auto* all = new std::vector<Offer>;
    return *all;
  }

  static Attempt<Result> attempt(const Offer& offer, const OperatorCall& call,
                                 const Args&... args) {
    if (const auto reason = call.obstacle(offer.owner.technique->exactness); !reason.empty()) {
      return Declined{reason};
    }
    const InsideKernel inside;
    return offer.kernel(c10::unpackSymInt<Args>(args)...);
  }

  /// Runs the call on torch's kernel, whose result it returns, and on ours with spare arguments.
  static Result run_both(const Offer& offer, const OperatorCall& call, c10::DispatchKeySet keys,
                         const Args&... args) {
    TimedCall timed(*offer.owner.technique, kind_of_call(name(), args...));
    std::optional<std::tuple<std::decay_t<Args>...>> spares;
    timed.prepare([&] { spares.emplace(spare_of<Args>(args)...); });
    const auto run_own = [&] {
      const auto outcome =
          std::apply([&](auto&... each) { return attempt(offer, call, each...); }, *spares);
      return outcome.index() == 1 ? tensors_of(std::get<1>(outcome)) : std::vector<at::Tensor>();
    };
    timed.before_stock(run_own);
    Result result = Operator::redispatch(keys, args...);
    timed.after_stock(tensors_of(result), run_own);
    return result;
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher sets the signature.
  static Result dispatch(c10::DispatchKeySet keys, Args... args) {
    keys = keys &
           c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    if (keys.remove(c10::DispatchKey::PythonDispatcher).highestPriorityTypeId() !=
        c10::DispatchKey::CPU) {
      return Operator::redispatch(keys, args...);
    }
    const OperatorCall call(args...);
    const auto kernels = kernels_in_force(call.has_node());
    std::vector<std::pair<std::string_view, std::string_view>> reasons_by_key;
    for (const auto& offer : offers()) {
      if ((kernels.timed & offer.owner.bit) != 0) {
        return run_both(offer, call, keys, args...);
      }
      if ((kernels.bits & offer.owner.bit) == 0 ||
          (kernels.refused != nullptr &&
           kernels.refused->contains(kind_of_call(name(), args...)))) {
        continue;
      }
      auto outcome = attempt(offer, call, args...);
      if (outcome.index() == 1) {
        ++*offer.owner.uses;
        return std::get<1>(std::move(outcome));
      }
      if (const auto reason = std::get<0>(outcome).reason; !reason.empty() && !kernels.is_quiet) {
        reasons_by_key.emplace_back(offer.owner.technique->key, reason);
      }
    }
    // torch runs first, so that a call which it refuses gets its error and no message of ours.
    Result result = Operator::redispatch(keys, args...);
    for (const auto& [key, reason] : reasons_by_key) {
      name_declined_call(key, reason);
    }
    return result;
  }
};

/// Offers a kernel for an operator, as in `replace_operator<at::_ops::convolution>(convolution)`.
template <typename Operator>
Replacement replace_operator(typename ReplacedOperator<Operator>::Kernel kernel) {
  using Replaced = ReplacedOperator<Operator>;
  return {.operator_name = Replaced::name(),
          .add = [kernel](const KernelOwner& owner) { Replaced::add(owner, kernel); },
          .intercept = Replaced::intercept};
}

}  // namespace autotrainer
