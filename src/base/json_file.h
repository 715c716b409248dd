#pragma once

// Parses stored JSON that a user names, and that may be any other file by mistake.

#include <cstdint>
#include <filesystem>
#include <string>

#include "base/json.h"

namespace autotrainer {

/// Returns the content of a JSON file. Throws std::invalid_argument, with `remedy`, if it is
/// missing, unreadable or too large to be one of ours.
std::string read_json_text(const std::filesystem::path& path, const std::string& remedy);

/// Parses a JSON object. Throws Json::exception for bad syntax. Throws std::invalid_argument, with
/// a phrase such as "it is nested too deeply", for a repeated key or a shape that we never store.
Json parse_stored(const std::string& text);

}  // namespace autotrainer
