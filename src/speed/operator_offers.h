#pragma once

// Chooses between our kernels and torch's for each call of one operator.

#include <c10/core/DispatchKeySet.h>

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kernels/attempt.h"
#include "speed/kernel_registry.h"
#include "speed/operator_call.h"
#include "speed/timed_call.h"

namespace torch {
class Library;
}

namespace autotrainer {

/// One call with its typed arguments. A null kernel stands for torch's.
class OfferedCall {
 public:
  virtual ~OfferedCall() = default;

  /// Runs the real call and keeps its result, unless the kernel declines.
  virtual std::optional<Declined> run(AnyKernel kernel) = 0;
  virtual CallResults results() const = 0;
  /// See TimedCall::RunSpare.
  virtual CallResults run_spare(AnyKernel kernel, SpareArguments& spares,
                                c10::function_ref<void()> start) = 0;
};

/// Sets up the state of torch in which a kernel of one level runs, while it lives.
class KernelGuard {
 public:
  explicit KernelGuard(Level level);

 private:
  std::optional<InsideKernel> inside_;
};

/// Returns the keys that lead from one of our levels to the kernel that torch would have run.
c10::DispatchKeySet keys_of_stock(Level level, c10::DispatchKeySet keys);
/// Returns whether a call with those keys is one for the CPU.
bool may_offer(Level level, c10::DispatchKeySet keys);

class OperatorOffers {
 public:
  using Register = void (*)(torch::Library& library, const char* name);

  OperatorOffers(const std::string& name, const std::string& overload, Level level,
                 Register register_dispatch);

  /// Returns a name such as "aten::bernoulli_.float".
  const std::string& name() const { return name_; }
  void add(const KernelOwner& owner, AnyKernel kernel);
  /// Has the dispatcher offer us the operator's calls from now on.
  void intercept();

  /// Runs a call on the kernel that is chosen for it, and on those that are being timed.
  void serve(const OperatorCall& facts, OfferedCall& call) const;

 private:
  struct Offer {
    KernelOwner owner;
    AnyKernel kernel;
    std::string family;  ///< The technique and the operator, with which each kind of call begins.
  };

  void run_beside_stock(const std::vector<const Offer*>& timed, const OperatorCall& facts,
                        OfferedCall& call) const;

  std::string name_;
  Level level_;
  Register register_dispatch_;
  std::once_flag is_intercepted_;
  std::vector<Offer> offers_;
};

}  // namespace autotrainer
