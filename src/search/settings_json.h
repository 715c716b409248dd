#pragma once

// Converts Settings to and from the JSON that reports, cards and other ranks use.

#include "autotrainer/plan/settings.h"
#include "base/json.h"

namespace autotrainer {

Json write_settings(const Settings& config);
Settings read_settings(const Json& json);

}  // namespace autotrainer
