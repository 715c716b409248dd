// The technique "workers": a DataLoader fetches its batches in worker processes. Python's
// PreparedLoader carries it out.

#include <algorithm>
#include <set>

#include "autotrainer/plan/plan.h"
#include "plan/technique.h"

namespace autotrainer::workers_technique {
namespace {

Candidates offer(const SearchContext& context) {
  const auto& traits = context.traits;
  if (!traits.loader || (traits.current.loader.native && traits.loader->is_native_whole)) {
    return {};
  }
  const auto most = plan_workers(context.share, traits.loader->batch_bytes);
  const int workers = std::max(1, most.workers);
  // Each trial of workers takes many steps, so a real run has only one. It comes only if the loop
  // waits for data, and the loop's own core is then free as well.
  const bool has_spare_core = most.workers == context.share.cores - 1;
  const auto counts = context.request.is_live ? std::set{workers + (has_spare_core ? 1 : 0)}
                                              : std::set{std::min(2, workers), workers};
  Candidates candidates;
  for (const int count : counts) {
    // A native loader of whole batches has no workers, so on top of it this changes nothing.
    const auto change = [count, most,
                         is_whole = traits.loader->is_native_whole](Settings& settings) {
      if (!settings.loader.native || !is_whole) {
        settings.loader.workers = count;
        settings.loader.prefetch = std::max(1, most.prefetch);
      }
    };
    candidates.push_back(
        {.label = "workers=" + std::to_string(count),
         .change = change,
         .obstacle = first_of({traits.loader->worker_obstacle, most.workers == 0 ? most.reason : "",
                               when(is_quicker_alone(*traits.loader), kQuickerAlone)}),
         .needs_data_wait = count > traits.current.loader.workers,
         // Workers that must share a few cores with the step seldom repay their start in a trial.
         .prior = {.gain = 0.3, .risk = context.share.cores < 4 ? 0.5 : 0.1}});
  }
  return candidates;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_technique({
    .key = "workers",
    .summary = "Fetches a DataLoader's batches in worker processes, where random augmentation "
               "draws other numbers. Python only.",
    .serves = Serves::loader,
    .exactness = Exactness::bit_for_bit,
    .guard = "A worker's batch is used only if its copy of the data set equals the program's.",
    .order = 20,
    .excludes = {"native_loader"},
    .offer = offer,
});

}  // namespace
}  // namespace autotrainer::workers_technique
