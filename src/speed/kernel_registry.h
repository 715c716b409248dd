#pragma once

// The techniques that replace some of torch's operators with kernels of ours. Such a technique
// names its operators with `replace_operator`, and needs no other hook.

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "plan/technique.h"
#include "speed/kernel_scope.h"

namespace autotrainer {
class OperatorOffers;
}

#pragma GCC visibility push(default)
namespace autotrainer {

/// A registered technique, as its kernels know it.
struct KernelOwner {
  const Technique* technique = nullptr;
  UseCount* uses = nullptr;
  std::uint64_t bit = 0;  ///< Its bit in a KernelSet.
};

/// A kernel whose signature only its operator knows.
using AnyKernel = void (*)();

/// A kernel for one operator.
struct Replacement {
  OperatorOffers* offers = nullptr;
  AnyKernel kernel = nullptr;
};

/// Registers a technique and its kernels, while the library loads. Returns its count of uses.
UseCount& register_kernels(Technique technique, std::vector<Replacement> replacements);

/// Returns a kernel technique's candidate, if the model trains on the CPU and `is_of_use`.
Candidates offer_kernels(const std::string& key, const SearchContext& context, bool is_of_use,
                         std::string_view obstacle = {});

/// Returns the kernels of the techniques that `settings` has, and the `timed` ones. torch's
/// dispatcher is left untouched until this function is first asked for a kernel.
KernelSet kernels_for(const Settings& settings, bool is_trial,
                      const std::set<std::string>& timed = {});

/// Returns the names of the operators that each technique replaces, by its key.
std::map<std::string, std::vector<std::string>> replaced_operators();

/// Says, once for each reason, that a technique's kernel has handed a call to torch.
void name_declined_call(std::string_view key, std::string_view reason);

/// Sends those messages to `warn` instead of standard error. Call it before any kernel runs.
void set_kernel_warner(std::function<void(const std::string&)> warn);

}  // namespace autotrainer
#pragma GCC visibility pop
