// The technique "channels_last": 2-D convolutions keep the channels innermost in memory. A C++
// model's weights take that layout, and the activations follow. The Python file of the same name
// changes the activations alone.

#include <ATen/core/grad_mode.h>

#include <memory>

#include "autotrainer/base/log.h"
#include "autotrainer/plan/plan.h"
#include "speed/snapshot.h"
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

constexpr const char* kOtherMasks =
    "in channels_last, random numbers that are drawn for each element of a feature map, as dropout "
    "does, fall on other elements than in the plain layout";
constexpr const char* kSeenTwice = ". The layers before the view() have seen this batch twice";

/// Runs a model in channels_last, and puts the layout back if the model cannot run in it.
class GuardedForward {
 public:
  GuardedForward(ForwardPass inner, ModelTarget model)
      : inner_(std::move(inner)), model_(std::move(model)) {}

  at::Tensor operator()(const at::Tensor& input) const {
    if (state_->is_off) {
      return inner_(input);
    }
    // Most models that cannot run show it at once, so only the first calls with and without
    // gradients pay for a snapshot.
    auto& has_run = at::GradMode::is_enabled() ? state_->has_trained : state_->has_evaluated;
    std::optional<Snapshot> before;
    if (model_.falls_back && !has_run.exchange(true)) {
      auto tensors = model_.buffers();
      tensors.push_back(input.new_empty({0}));  // This brings in the generator of its device.
      before.emplace(tensors);
    }
    try {
      auto output = inner_(input).contiguous();
      ++*uses_;
      if (before && before->drew_random_numbers()) {
        Log().info(kOtherMasks);
      }
      return output;
    } catch (const c10::Error& error) {
      if (!model_.falls_back || !is_layout_error(error.msg())) {
        throw;
      }
    }
    if (before) {
      before->restore();
    }
    Log().warn(std::string(kLayoutFallback) + (before ? "" : kSeenTwice));
    set_channels_last(model_.parameters(), false);
    state_->is_off = true;
    return inner_(input);
  }

 private:
  struct State {
    std::atomic<bool> has_trained = false;
    std::atomic<bool> has_evaluated = false;
    std::atomic<bool> is_off = false;
  };

  ForwardPass inner_;
  ModelTarget model_;
  UseCount* uses_ = &uses_of("channels_last");
  std::shared_ptr<State> state_ = std::make_shared<State>();  ///< Copies of a model share it.
};

ForwardPass wrap_forward(ForwardPass inner, const ModelTarget& model) {
  set_channels_last(model.parameters(), true);
  return GuardedForward(std::move(inner), model);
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
            "In Python, an activation gets its plain layout back before any operator that could "
            "tell. In C++, a view() that fails puts the layout back and reruns the call.",
        // On a GPU its gain depends on the precision. On a CPU it is the likelier gain of the two.
        .order = 110,
        .order_on_cpu = 85,
        .prior = {.gain = 0.2, .risk = 0.1},
        .offer = offer,
    },
    {.wrap_forward = wrap_forward});

}  // namespace
}  // namespace autotrainer::channels_last_technique
