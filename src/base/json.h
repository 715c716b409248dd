#pragma once

// Defines the JSON type that the library uses, and helpers that read and write structs.

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace autotrainer {

using Json = nlohmann::ordered_json;

/// Returns indented JSON text. Bytes that are not UTF-8, as in some paths and error messages, are
/// replaced and cause no error.
inline std::string dump(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

/// Returns whether the text is UTF-8, and has no mark of a letter that was lost in decoding.
inline bool is_whole_text(const std::string& text) {
  return dump(text).find("\uFFFD") == std::string::npos;
}

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// Returns a visitor that stores each member in `json`. Pass it to a function that calls
/// `visit(name, member)` for each member of a struct.
inline auto writing_to(Json& json) {
  return [&json](const char* name, const auto& member) { json[name] = member; };
}
inline auto reading_from(const Json& json) {
  return [&json](const char* name, auto& member) { json.at(name).get_to(member); };
}

}  // namespace autotrainer
