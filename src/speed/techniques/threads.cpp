// The technique "threads": torch's operators use another number of threads.

#include <ATen/Parallel.h>

#include <algorithm>
#include <set>

#include "plan/technique.h"

// These are null where torch is built without MKL.
extern "C" [[gnu::weak, gnu::visibility("default")]] int mkl_serv_get_dynamic();
extern "C" [[gnu::weak, gnu::visibility("default")]] void mkl_serv_set_dynamic(int is_dynamic);

namespace autotrainer::threads_technique {
namespace {

std::string obstacle(const SearchContext& context) {
  const bool is_live = context.request.is_live;
  const bool is_lowered = context.traits.current.threads < context.share.threads;
  return first_of(
      {when(context.traits.threads_set_by_user, "OMP_NUM_THREADS is set"),
       when(is_live && context.job.world_size > 1, "replicas must all round their updates alike"),
       when(is_live && is_lowered, "the program has chosen its number of threads"),
       context.traits.obstacle_to("threads").value_or("")});
}

Candidates offer(const SearchContext& context) {
  const int most = context.share.threads;
  std::set<int, std::greater<>> counts = {most, 1};
  if (context.gpu == nullptr) {
    counts.insert({std::max(1, most / 2), std::max(1, most / 4)});
  }
  const int before = context.traits.current.threads;
  Candidates candidates;
  for (const int count : counts) {
    candidates.push_back(
        {.label = "threads=" + std::to_string(count),
         .change = [count](Settings& settings) { settings.threads = count; },
         .obstacle = obstacle(context),
         // More threads than cores wait for each other. With fewer, a step may lose in proportion.
         .prior = {.gain = before > most && count == most ? 0.5 : Prior{}.gain,
                   .risk = std::max(Prior{}.risk, (1.0 * std::min(before, most) / count) - 1),
                   .warm_up = 1}});
  }
  return candidates;
}

/// torch also forbids MKL to use fewer threads for small products, for good. That would leave small
/// steps slower after a trial than before it.
void set_threads(int count) {
  const bool is_dynamic = mkl_serv_get_dynamic != nullptr && mkl_serv_get_dynamic() != 0;
  at::set_num_threads(count);
  if (is_dynamic && mkl_serv_set_dynamic != nullptr) {
    mkl_serv_set_dynamic(1);
  }
}

void write_process(const Settings& settings) {
  if (settings.threads != at::get_num_threads()) {
    set_threads(settings.threads);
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
