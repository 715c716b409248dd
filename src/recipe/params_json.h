#pragma once

// Converts a recipe's parameters to and from JSON, for checkpoints, journals and cards.

#include "autotrainer/recipe/recipe.h"
#include "base/json.h"

namespace autotrainer {

inline Json write_params(const Params& params) {
  auto json = Json::object();
  for (const auto& [name, value] : params) {
    json[name] = std::visit([](const auto& plain) { return Json(plain); }, value);
  }
  return json;
}

inline Params read_params(const Json& json) {
  Params params;
  for (const auto& entry : json.items()) {
    const auto& value = entry.value();
    params[entry.key()] = value.is_string()           ? Value(value.get<std::string>())
                          : value.is_number_integer() ? Value(value.get<std::int64_t>())
                                                      : Value(value.get<double>());
  }
  return params;
}

}  // namespace autotrainer
