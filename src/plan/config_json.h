#pragma once

// Converts a training config to and from a JSON object, for files that embed one.

#include "autotrainer/plan/config.h"
#include "base/json.h"

namespace autotrainer {

Json write_config(const TrainConfig& config);
TrainConfig read_config(const Json& json, const std::string& where);

}  // namespace autotrainer
