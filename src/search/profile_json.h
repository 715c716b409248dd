#pragma once

// Converts input-pipeline settings and profiles to and from JSON. The keys are the Python names,
// and users' scripts rely on them.

#include "base/json.h"
#include "search/profile.h"

namespace autotrainer {

Json write_knobs(const Knobs& knobs);
Knobs read_knobs(const Json& json);
Json write_profile(const Profile& profile);
Profile read_profile(const Json& json);

}  // namespace autotrainer
