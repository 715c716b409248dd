// Keeps the techniques that replace operators, and turns settings into a set of their kernels.

#include "speed/kernel_registry.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <limits>
#include <mutex>

#include "autotrainer/base/log.h"
#include "base/errors.h"
#include "speed/operator_offers.h"

namespace autotrainer {
namespace {

struct KernelTechnique {
  KernelOwner owner;
  std::vector<Replacement> replacements;
};

std::vector<KernelTechnique>& kernel_techniques() {
  static auto* all = new std::vector<KernelTechnique>;
  return *all;
}

/// The function is never destroyed, as Python's could not be once the interpreter has ended.
std::function<void(const std::string&)>& kernel_warner() {
  static auto* warn = new std::function([](const std::string& message) { Log().warn(message); });
  return *warn;
}

/// Returns a copy that is never freed, since a backward pass may need it at any later time.
const CallChoices* kept_for_good(const CallChoices& calls) {
  static auto* const all = new std::set<CallChoices>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return calls.empty() ? nullptr : &*all->insert(calls).first;
}

std::vector<CallTiming> time_calls(const std::set<std::string>& keys,
                                   const std::function<void()>& run_steps) {
  take_call_timings();
  time_kernels_in_force(kernels_for({}, /*is_trial=*/true, keys).timed);
  const auto stop = c10::make_scope_exit([] { time_kernels_in_force(0); });
  run_steps();
  return take_call_timings();
}

}  // namespace

UseCount& register_kernels(Technique technique, std::vector<Replacement> replacements) {
  const auto index = kernel_techniques().size();
  require(index < std::numeric_limits<decltype(KernelSet::bits)>::digits,
          "A KernelSet has no bit left for another technique. Widen it.");
  call_timer() = time_calls;
  const auto key = technique.key;
  auto& uses = register_technique(std::move(technique));
  const KernelOwner owner{
      .technique = find_technique(key), .uses = &uses, .bit = std::uint64_t{1} << index};
  for (const auto& replacement : replacements) {
    replacement.offers->add(owner, replacement.kernel);
  }
  kernel_techniques().push_back({.owner = owner, .replacements = std::move(replacements)});
  return uses;
}

Candidates offer_kernels(const std::string& key, const SearchContext& context, bool is_of_use,
                         std::string_view obstacle) {
  if (context.gpu != nullptr || !is_of_use) {
    return {};
  }
  const bool must_be_exact = at::globalContext().deterministicAlgorithms() &&
                             find_technique(key)->exactness != Exactness::bit_for_bit;
  return {switch_on(
      key, must_be_exact ? "deterministic algorithms were asked for" : std::string(obstacle))};
}

KernelSet kernels_for(const Settings& settings, bool is_trial, const std::set<std::string>& timed) {
  KernelSet kernels{.is_quiet = is_trial, .choices = kept_for_good(settings.call_choices)};
  for (const auto& [owner, replacements] : kernel_techniques()) {
    const bool is_timed = timed.contains(owner.technique->key);
    if (is_timed || settings.has(owner.technique->key)) {
      kernels.timed |= is_timed ? owner.bit : 0;
      kernels.bits |= settings.has(owner.technique->key) ? owner.bit : 0;
      for (const auto& replacement : replacements) {
        replacement.offers->intercept();
      }
    }
  }
  return kernels;
}

std::map<std::string, std::vector<std::string>> replaced_operators() {
  std::map<std::string, std::vector<std::string>> names;
  for (const auto& [owner, replacements] : kernel_techniques()) {
    for (const auto& replacement : replacements) {
      names[owner.technique->key].push_back(replacement.offers->name());
    }
  }
  return names;
}

void name_declined_call(std::string_view key, std::string_view reason) {
  if (const auto message = note_fallback(key, reason); !message.empty()) {
    kernel_warner()(message);
  }
}

void set_kernel_warner(std::function<void(const std::string&)> warn) {
  kernel_warner() = std::move(warn);
}

}  // namespace autotrainer
