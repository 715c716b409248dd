// The technique "native_loader": batches come from our own gather or image pipeline, or the
// loader's own code calls our transforms, decoders and collation. Python's PreparedLoader carries
// it out, and a C++ loader is always native.

#include "plan/technique.h"

namespace autotrainer::native_loader_technique {
namespace {

Candidates offer(const SearchContext& context) {
  const auto& traits = context.traits;
  if (!traits.loader) {
    return {};
  }
  auto candidate = switch_on("native_loader", traits.loader->native_obstacle);
  candidate.needs_data_wait = traits.current.loader.workers == 0;
  // The script's workers take cores from the whole step, even while no batch is waited for.
  candidate.part = candidate.needs_data_wait ? Part::data : Part::step;
  candidate.is_exact = traits.loader->is_native_exact &&
                       (candidate.needs_data_wait || !traits.loader->is_native_whole);
  return {candidate};
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_technique({
    .key = "native_loader",
    .summary = "Gathers or collates batches, decodes and transforms images, and runs a data set's "
               "own code on threads where that is safe.",
    .serves = Serves::loader,
    .exactness = Exactness::rounding,
    .guard = "The data set, its subsets and its transforms are recognised anew at each use.",
    .order = 10,
    .prior = {.gain = 0.3},
    .offer = offer,
});

}  // namespace
}  // namespace autotrainer::native_loader_technique
