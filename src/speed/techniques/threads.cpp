// The technique "threads": torch's operators use another number of threads.

#include <ATen/Parallel.h>

#include <algorithm>
#include <set>

#include "plan/technique.h"

namespace autotrainer::threads_technique {
namespace {

Candidates offer(const SearchContext& context) {
  const int most = context.share.threads;
  std::set<int, std::greater<>> counts = {most, 1};
  if (context.gpu == nullptr) {
    counts.insert({std::max(1, most / 2), std::max(1, most / 4)});
  }
  Candidates candidates;
  for (const int count : counts) {
    candidates.push_back(
        {.label = "threads=" + std::to_string(count),
         .change = [count](Settings& settings) { settings.threads = count; },
         .obstacle = when(context.traits.threads_set_by_user, "OMP_NUM_THREADS is set")});
  }
  return candidates;
}

void write_process(const Settings& settings) {
  if (settings.threads != at::get_num_threads()) {
    at::set_num_threads(settings.threads);
    ++uses_of("threads");
  }
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_technique({
    .key = "threads",
    .summary = "Gives torch's operators all, half, a quarter or one of this process's cores.",
    .serves = Serves::step,
    .exactness = Exactness::rounding,
    .order = 120,
    .offer = offer,
    .read_process = [](Settings& settings) { settings.threads = at::get_num_threads(); },
    .write_process = write_process,
});

}  // namespace
}  // namespace autotrainer::threads_technique
