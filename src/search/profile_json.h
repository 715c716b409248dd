#pragma once

// The names are Python's, and a format that users' scripts read.

#include "base/json.h"
#include "search/profile.h"

namespace autotrainer {

Json write_knobs(const Knobs& knobs);
Knobs read_knobs(const Json& json);
Json write_profile(const Profile& profile);
Profile read_profile(const Json& json);

}  // namespace autotrainer
