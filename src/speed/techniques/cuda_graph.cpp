// The technique "cuda_graph": a C++ program's whole step is replayed as one CUDA graph. GraphedStep
// carries it out.

#include "plan/technique.h"

namespace autotrainer::cuda_graph_technique {
namespace {

Candidates offer(const SearchContext& context) {
  const auto obstacle = context.traits.obstacle_to("cuda_graph");
  if (context.gpu == nullptr || !obstacle) {
    return {};
  }
  // LibTorch's own optimizers compute on the host, which a graph cannot replay.
  const auto change = [](Settings& settings) {
    settings.cuda_graph = settings.fused_optimizer = true;
  };
  const bool may_fuse = context.request.filter.allows("fused_optimizer");
  return {
      {.label = label_of("cuda_graph"),
       .change = change,
       .obstacle = first_of({context.graph_obstacle(), *obstacle,
                             context.traits.obstacle_to("fused_optimizer").value_or(""),
                             when(!may_fuse, "it needs fused_optimizer, which is ruled out")})}};
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_technique({
    .key = "cuda_graph",
    .summary = "Replays the whole step as one CUDA graph, after autotune(). C++ only.",
    .serves = Serves::step,
    .exactness = Exactness::rounding,
    .guard = "Other shapes run without it, other options or modes have it captured again, and "
             "a host-side value that changes ends it.",
    .order = 130,
    .excludes = {"fp16"},  // The host runs its loss scaler.
    .offer = offer,
});

}  // namespace
}  // namespace autotrainer::cuda_graph_technique
