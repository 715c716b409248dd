// The technique "fast_dropout": torch's `bernoulli_` operator calls our kernel, which draws the
// same masks with vector instructions.

#include <ATen/ops/bernoulli_ops.h>

#include "kernels/bernoulli.h"
#include "speed/operator_override.h"
#include "speed/process_settings.h"

namespace autotrainer::fast_dropout_technique {
namespace {

Candidates offer(const SearchContext& context) {
  if (context.gpu != nullptr || !context.traits.dropout) {
    return {};
  }
  return {switch_on("fast_dropout", when(!bernoulli_matches_torch(),
                                         "this build of torch draws its masks in another way"))};
}

OperatorOverride& operators();

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
UseCount& uses = register_switch(
    {
        .key = "fast_dropout",
        .summary = "Draws torch's own dropout masks in blocks, with vector instructions.",
        .serves = Serves::operators,
        .exactness = Exactness::bit_for_bit,
        .guard = "Any mask but a dense floating-point one of 1,024 or more elements goes to torch.",
        .order = 70,
        .offer = offer,
    },
    [] { return operators().enabled(); }, [](bool on) { operators().enable(on); });

at::Tensor& bernoulli(c10::DispatchKeySet keys, at::Tensor& mask, double chance,
                      std::optional<at::Generator> generator) {
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (keys.highestPriorityTypeId() == c10::DispatchKey::CPU &&
      bernoulli_in_blocks(mask, chance, generator)) {
    ++uses;
    return mask;
  }
  return at::_ops::bernoulli__float::redispatch(keys, mask, chance, std::move(generator));
}

/// The override sits just above the back ends, where it displaces no kernel of torch's.
OperatorOverride& operators() {
  static auto* instance =
      new OperatorOverride(c10::DispatchKey::BackendSelect, [](torch::Library& library) {
        if (bernoulli_matches_torch()) {
          library.impl("bernoulli_.float", TORCH_FN(bernoulli));
        }
      });
  return *instance;
}

}  // namespace
}  // namespace autotrainer::fast_dropout_technique
