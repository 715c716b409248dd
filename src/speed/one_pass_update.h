#pragma once

// The update of LibTorch's RMSprop and Adagrad on our kernel.

#include <torch/optim/optimizer.h>

#include <optional>

#include "autotrainer/plan/traits.h"
#include "kernels/attempt.h"

namespace autotrainer {

bool has_one_pass_update(const torch::optim::Optimizer& optimizer);

/// Offers the technique "one_pass_optimizer" if it serves this optimizer, and that is on the CPU.
void offer_one_pass_update(const torch::optim::Optimizer& optimizer, Traits& traits);

/// Takes the optimizer's step, or changes nothing. The first step of a parameter is declined, so
/// that the optimizer makes its own state.
std::optional<Declined> try_one_pass_update(torch::optim::Optimizer& optimizer);

}  // namespace autotrainer
