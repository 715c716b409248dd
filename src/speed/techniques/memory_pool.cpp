// The technique "memory_pool": freed host tensors are kept for the next step.

#include "device/memory_pool.h"

#include "speed/process_settings.h"

namespace autotrainer::memory_pool_technique {
namespace {

Candidates offer(const SearchContext& context) {
  return context.gpu == nullptr ? Candidates{switch_on("memory_pool")} : Candidates{};
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_switch(
    {
        .key = "memory_pool",
        .summary = "Reuses freed host tensors instead of faulting their pages in again.",
        .serves = Serves::step,
        .exactness = Exactness::bit_for_bit,
        .guard = "Only blocks of 128 KiB or more are kept, and they add at most a quarter to the "
                 "process's peak memory.",
        .order = 50,
        .prior = {.gain = 0.1, .warm_up = 1, .is_safe_bet = true},
        .offer = offer,
    },
    memory_pool_enabled, enable_memory_pool);

}  // namespace
}  // namespace autotrainer::memory_pool_technique
