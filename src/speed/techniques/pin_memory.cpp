// The technique "pin_memory": a DataLoader puts its batches in page-locked memory. Python's
// PreparedLoader carries it out, and a native loader of whole batches pins its own.

#include "plan/technique.h"

namespace autotrainer::pin_memory_technique {
namespace {

Candidates offer(const SearchContext& context) {
  const auto& loader = context.traits.loader;
  if (context.gpu == nullptr || !loader || !loader->pinnable) {
    return {};
  }
  const auto change = [is_whole = loader->is_native_whole](Settings& settings) {
    settings.loader.pin_memory |= !settings.loader.native || !is_whole;
  };
  return {{.label = label_of("pin_memory"), .change = change}};
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_technique({
    .key = "pin_memory",
    .summary = "Pins a DataLoader's batches, so that their copies to the GPU overlap with compute.",
    .serves = Serves::loader,
    .exactness = Exactness::bit_for_bit,
    .order = 30,
    .excludes = {"native_loader"},
    .offer = offer,
});

}  // namespace
}  // namespace autotrainer::pin_memory_technique
