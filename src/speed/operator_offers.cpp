// Looks up the choice for each call, runs the chosen kernel, and names what it declines.

#include "speed/operator_offers.h"

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <algorithm>

#include "autotrainer/base/clock.h"
#include "kernels/operands.h"

namespace autotrainer {
namespace {

std::optional<bool> choice_among(const CallChoices* choices, std::string_view kind) {
  if (choices == nullptr) {
    return std::nullopt;
  }
  const auto found = choices->find(kind);
  return found == choices->end() ? std::nullopt : std::optional(found->second);
}

/// Returns a name that lasts until this thread asks for the next.
const std::string& kind_of(const std::string& family, const OperatorCall& facts) {
  thread_local std::string kind;
  kind.assign(family).append(kEndOfFamily);
  facts.add_size_class(kind);
  return kind;
}

/// The run has announced its own bf16, and need not hear from each kernel that this is not fp32.
bool is_due_to_our_bf16(std::string_view reason, const OperatorCall& facts) {
  return reason == kernels::kNotFp32.reason &&
         (facts.has_bf16() || at::autocast::is_autocast_enabled(at::kCPU)) &&
         was_used_lately("bf16");
}

}  // namespace

KernelGuard::KernelGuard(Level level) {
  if (level == Level::backend) {
    inside_.emplace();
  }
}

c10::DispatchKeySet keys_of_stock(Level level, c10::DispatchKeySet keys) {
  using c10::DispatchKey;
  using c10::DispatchKeySet;
  if (level == Level::backend) {
    return keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  }
  // AutogradOther still has the kernel that AutogradCPU had. A compiler's dispatcher in Python must
  // choose again, as it may have a decomposition for that key.
  const auto kept = c10::after_autograd_keyset | DispatchKeySet(DispatchKey::PythonDispatcher);
  return (keys & kept).add(DispatchKey::AutogradOther);
}

bool may_offer(Level level, c10::DispatchKeySet keys) {
  if (level == Level::autograd) {
    return true;
  }
  return keys.remove(c10::DispatchKey::PythonDispatcher).highestPriorityTypeId() ==
         c10::DispatchKey::CPU;
}

OperatorOffers::OperatorOffers(const std::string& name, const std::string& overload, Level level,
                               Register register_dispatch)
    : name_(overload.empty() ? name : name + "." + overload),
      level_(level),
      register_dispatch_(register_dispatch) {}

void OperatorOffers::add(const KernelOwner& owner, AnyKernel kernel) {
  offers_.push_back(
      {.owner = owner, .kernel = kernel, .family = owner.technique->key + " " + name_});
}

void OperatorOffers::intercept() {
  std::call_once(is_intercepted_, [&] {
    const auto key =
        level_ == Level::backend ? c10::DispatchKey::BackendSelect : c10::DispatchKey::AutogradCPU;
    // The library is never destroyed, since at exit the dispatcher may be gone.
    static auto* const libraries = new std::deque<torch::Library>;
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    register_dispatch_(
        libraries->emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__),
        name_.c_str());
  });
}

void OperatorOffers::serve(const OperatorCall& facts, OfferedCall& call) const {
  const auto kernels = kernels_in_force(facts.has_node());
  std::vector<const Offer*> timed;
  std::vector<std::pair<const Offer*, std::string_view>> reasons;
  for (const auto& offer : offers_) {
    const bool is_on = (kernels.bits & offer.owner.bit) != 0;
    const bool is_timed = (kernels.timed & offer.owner.bit) != 0;
    if (!is_on && !is_timed) {
      continue;
    }
    auto reason = facts.obstacle(offer.owner.technique->exactness);
    if (reason.empty()) {
      const auto choice = kernels.choices != nullptr
                              ? choice_among(kernels.choices, kind_of(offer.family, facts))
                              : std::nullopt;
      if (!choice && is_timed) {
        timed.push_back(&offer);
      } else if (choice ? *choice
                        : is_on && choice_among(kernels.choices, offer.family).value_or(true)) {
        const auto declined = call.run(offer.kernel);
        if (!declined) {
          ++*offer.owner.uses;
          return;
        }
        reason = declined->reason;
      }
    }
    if (!reason.empty() && is_on && !kernels.is_quiet && !is_due_to_our_bf16(reason, facts)) {
      reasons.emplace_back(&offer, reason);
    }
  }
  // torch runs first, so that a call which it refuses gets its error and no message of ours.
  if (timed.empty() || is_timing_a_call()) {
    call.run(nullptr);
  } else {
    run_beside_stock(timed, facts, call);
  }
  for (const auto& [offer, reason] : reasons) {
    name_declined_call(offer->owner.technique->key, reason);
  }
}

void OperatorOffers::run_beside_stock(const std::vector<const Offer*>& timed,
                                      const OperatorCall& facts, OfferedCall& call) const {
  std::vector<TimedCall> timings;
  for (const auto* offer : timed) {
    timings
        .emplace_back(*offer->owner.technique, level_, kind_of(offer->family, facts),
                      facts.may_draw())
        .before_stock(
            [&](auto& spares, auto start) { return call.run_spare(offer->kernel, spares, start); },
            [&](auto& spares, auto start) { return call.run_spare(nullptr, spares, start); });
  }
  const double began = steady_seconds();
  call.run(nullptr);
  const double seconds = steady_seconds() - began;
  for (auto& timing : timings) {
    timing.after_stock(seconds, call.results());
  }
}

}  // namespace autotrainer
