#pragma once

// How an optimizer of a running program is checked without being stepped.

#include "autotrainer/plan/settings.h"
#include "autotrainer/search/parity.h"

namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace autotrainer {

/// Returns the result of two updates under `settings`, with the options of an SGD, Adam or AdamW,
/// on copies of a sample of its present gradients. The optimizer itself is not touched.
Fingerprint probe_update(const torch::optim::Optimizer& optimizer, const Settings& settings);

}  // namespace autotrainer
