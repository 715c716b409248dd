#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace autotrainer {

using Json = nlohmann::ordered_json;

/// Paths and error messages need not be UTF-8; stray bytes are replaced instead of thrown at.
inline std::string dump(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace autotrainer
