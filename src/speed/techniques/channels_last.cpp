// The technique "channels_last": the weights of 2-D convolutions, and so their activations, keep
// the channels innermost in memory. Python has a file of the same name for its own models.

#include "autotrainer/base/log.h"
#include "autotrainer/plan/plan.h"
#include "speed/step_hooks.h"

namespace autotrainer::channels_last_technique {
namespace {

Candidates offer(const SearchContext& context) {
  const auto& traits = context.traits;
  if (!traits.image_weights) {
    return {};
  }
  const bool shards = will_shard(context.job, traits, context.request);
  return {switch_on("channels_last", first_of({when(shards, "FSDP shards contiguous weights"),
                                               traits.obstacle_to("channels_last").value_or("")}))};
}

ForwardPass wrap_forward(ForwardPass inner, const ModelTarget& model) {
  set_channels_last(model.parameters(), true);
  return [inner = std::move(inner), model,
          &count = uses_of("channels_last")](const at::Tensor& input) {
    try {
      auto output = inner(input).contiguous();
      ++count;
      return output;
    } catch (const c10::Error& error) {
      if (!model.falls_back || !is_layout_error(error.msg())) {
        throw;
      }
    }
    Log().warn(kLayoutFallback);
    set_channels_last(model.parameters(), false);
    return inner(input).contiguous();
  };
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_technique(
    {
        .key = "channels_last",
        .summary =
            "Lays out 2-D convolutions with the channels innermost. Outputs stay contiguous.",
        .serves = Serves::step,
        .exactness = Exactness::rounding,
        .guard =
            "If the model cannot view() an activation, the layout is put back and the call rerun.",
        .order = 110,  // It comes after precision, on which its gain depends.
        .offer = offer,
    },
    {.wrap_forward = wrap_forward});

}  // namespace
}  // namespace autotrainer::channels_last_technique
