#pragma once

// The names are Python's, and a format that users' scripts read.

#include "autotrainer/search/profile.h"
#include "base/json.h"

namespace autotrainer {

Json write_knobs(const Knobs& knobs);
Knobs read_knobs(const Json& json);
Json write_profile(const Profile& profile);
Profile read_profile(const Json& json);

/// For a function that calls `visit(name, member)` with each member of a struct.
inline auto writing_to(Json& json) {
  return [&json](const char* name, const auto& member) { json[name] = member; };
}
inline auto reading_from(const Json& json) {
  return [&json](const char* name, auto& member) { json.at(name).get_to(member); };
}

}  // namespace autotrainer
