#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace autotrainer {

using Json = nlohmann::ordered_json;

/// Paths and error messages need not be UTF-8; stray bytes are replaced instead of thrown at.
inline std::string dump(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// For a function that calls `visit(name, member)` with each member of a struct.
inline auto writing_to(Json& json) {
  return [&json](const char* name, const auto& member) { json[name] = member; };
}
inline auto reading_from(const Json& json) {
  return [&json](const char* name, auto& member) { json.at(name).get_to(member); };
}

}  // namespace autotrainer
