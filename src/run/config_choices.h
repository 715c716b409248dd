#pragma once

// What a resolved config implies for the parts that each language builds for its run.

#include <cstdint>
#include <string>

#include "autotrainer/base/log.h"
#include "autotrainer/plan/config.h"
#include "autotrainer/plan/settings.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns whether the config has accumulation, clipping, lower precision or DeepSpeed. Its run
/// must then control the backward pass, even in a step that the program wrote.
bool changes_gradients(const TrainConfig& config);

/// Warns that a model with batch norm does not take the step of one large batch, if the config
/// accumulates.
void name_accumulated_norms(const TrainConfig& config, const Log& log);

/// Returns `chosen` with the config's workers and pinning, where the config sets them.
LoaderSettings configured_loader(const TrainConfig& config, LoaderSettings chosen, bool on_gpu);

/// Returns DeepSpeed's own config as JSON, for a model of so many parameters. As under the other
/// strategies, the weights stay in fp32 and lower precision is left to autocast.
std::string deepspeed_json(const TrainConfig& config, std::int64_t parameters);

}  // namespace autotrainer
#pragma GCC visibility pop
