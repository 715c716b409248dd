#pragma once

// Puts kernels of ours in the way of one of torch's operators.
//
// They sit at the dispatch key BackendSelect or AutogradCPU, where they displace no other kernel.
// The entry is made once and never removed. The dispatcher skips it until it is complete, so making
// it is safe while other threads run the operator.

#include <torch/library.h>

#include <optional>
#include <tuple>
#include <utility>

#include "kernels/attempt.h"
#include "speed/operator_offers.h"

namespace autotrainer {

template <typename Operator, Level kLevel, typename Schema = typename Operator::schema>
class ReplacedOperator;

/// Adapts the typed kernels of one operator, which is a struct of `at::_ops`, to OperatorOffers.
template <typename Operator, Level kLevel, typename Result, typename... Args>
class ReplacedOperator<Operator, kLevel, Result(Args...)> {
 public:
  /// A kernel takes the operator's arguments, with plain integers for symbolic ones.
  using Kernel = Attempt<Result> (*)(typename c10::remove_symint<Args>::type...);

  static Replacement replaced_by(Kernel kernel) {
    // This is never destroyed, as other threads may train during the exit.
    static auto* const all = offers = new OperatorOffers(
        Operator::name, Operator::overload_name, kLevel,
        [](torch::Library& library, const char* name) { library.impl(name, TORCH_FN(dispatch)); });
    return {.offers = all, .kernel = reinterpret_cast<AnyKernel>(kernel)};
  }

 private:
  static inline OperatorOffers* offers = nullptr;

  class Call final : public OfferedCall {
   public:
    Call(c10::DispatchKeySet keys, Args&... args) : keys_(keys), args_(args...) {}

    std::optional<Declined> run(AnyKernel kernel) override {
      outcome_ = std::apply([&](auto&... each) { return run_on(kernel, each...); }, args_);
      return outcome_.index() == 0 ? std::optional(std::get<0>(outcome_)) : std::nullopt;
    }

    CallResults run_spare(AnyKernel kernel, SpareArguments& spares,
                          c10::function_ref<void()> start) override {
      auto copies = std::apply(
          [&](auto&... each) {
            return std::tuple<std::decay_t<Args>...>{spares.of_parameter<Args>(each)...};
          },
          args_);
      start();
      return results_of(std::apply([&](auto&... each) { return run_on(kernel, each...); }, copies));
    }

    CallResults results() const override { return results_of(outcome_); }
    Result take_result() { return std::get<1>(std::move(outcome_)); }

   private:
    Attempt<Result> run_on(AnyKernel kernel, Args&... args) const {
      if (kernel == nullptr) {
        return Operator::redispatch(keys_, args...);
      }
      const KernelGuard guard(kLevel);
      return reinterpret_cast<Kernel>(kernel)(c10::unpackSymInt<Args>(args)...);
    }

    static CallResults results_of(const Attempt<Result>& outcome) {
      return outcome.index() == 1 ? tensors_of(std::get<1>(outcome)) : CallResults();
    }

    c10::DispatchKeySet keys_;
    std::tuple<Args&...> args_;
    Attempt<Result> outcome_;
  };

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher sets the signature.
  static Result dispatch(c10::DispatchKeySet keys, Args... args) {
    keys = keys_of_stock(kLevel, keys);
    if (!may_offer(kLevel, keys)) {
      return Operator::redispatch(keys, args...);
    }
    Call call(keys, args...);
    offers->serve(OperatorCall(kLevel, args...), call);
    return call.take_result();
  }
};

/// Offers a kernel for an operator, as in `replace_operator<at::_ops::mm>(kernels::mm)`.
template <typename Operator, Level kLevel = Level::backend>
Replacement replace_operator(typename ReplacedOperator<Operator, kLevel>::Kernel kernel) {
  return ReplacedOperator<Operator, kLevel>::replaced_by(kernel);
}

}  // namespace autotrainer
