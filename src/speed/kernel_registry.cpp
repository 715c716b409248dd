// Keeps the techniques that replace operators, and turns settings into a set of their kernels.

#include "speed/kernel_registry.h"

#include <limits>
#include <mutex>

#include "autotrainer/base/log.h"
#include "base/errors.h"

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
const decltype(Settings::refused_calls)* kept_for_good(
    const decltype(Settings::refused_calls)& calls) {
  static auto* const all = new std::set<decltype(Settings::refused_calls)>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return calls.empty() ? nullptr : &*all->insert(calls).first;
}

}  // namespace

UseCount& register_kernels(Technique technique, std::vector<Replacement> replacements) {
  const auto index = kernel_techniques().size();
  require(index < std::numeric_limits<decltype(KernelSet::bits)>::digits,
          "A KernelSet has no bit left for another technique. Widen it.");
  const auto key = technique.key;
  auto& uses = register_technique(std::move(technique));
  const KernelOwner owner{
      .technique = find_technique(key), .uses = &uses, .bit = std::uint64_t{1} << index};
  for (const auto& replacement : replacements) {
    replacement.add(owner);
  }
  kernel_techniques().push_back({.owner = owner, .replacements = std::move(replacements)});
  return uses;
}

KernelSet kernels_for(const Settings& settings, bool is_trial, const std::set<std::string>& timed) {
  KernelSet kernels{.is_quiet = is_trial, .refused = kept_for_good(settings.refused_calls)};
  for (const auto& [owner, replacements] : kernel_techniques()) {
    const bool is_timed = timed.contains(owner.technique->key);
    if (is_timed || settings.has(owner.technique->key)) {
      (is_timed ? kernels.timed : kernels.bits) |= owner.bit;
      for (const auto& replacement : replacements) {
        replacement.intercept();
      }
    }
  }
  return kernels;
}

std::map<std::string, std::vector<std::string>> replaced_operators() {
  std::map<std::string, std::vector<std::string>> names;
  for (const auto& [owner, replacements] : kernel_techniques()) {
    for (const auto& replacement : replacements) {
      names[owner.technique->key].push_back(replacement.operator_name);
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
