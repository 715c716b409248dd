#pragma once

// Reads and updates handwritten YAML files of settings, with errors that name the file and the
// line.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace autotrainer {

struct YamlValue {
  std::string text = {};   ///< The value as typed; empty for a key without one.
  std::string where = {};  ///< The location, such as "config.yaml, line 3".
  std::size_t offset = 0;  ///< The position in the file, at or shortly before the value.

  /// These functions convert the value. Their errors name `key` and the value's location.
  double number(const std::string& key) const;
  std::int64_t whole(const std::string& key) const;
  bool truth(const std::string& key) const;
  std::size_t choice(const std::string& key, const std::vector<std::string>& valid) const;
  [[noreturn]] void refuse(const std::string& why) const;
};

/// Returns the choice most like `word`: one that contains it or is part of it, if there is any, and
/// then the one with the smallest edit distance.
std::string nearest(const std::string& word, const std::vector<std::string>& choices);

/// Sets a top-level key of a file that `read_yaml` accepts, and keeps its other keys and comments.
/// Where the comments cannot stay, it keeps a copy of the file, and returns that copy's path.
std::optional<std::filesystem::path> set_in_yaml(const std::filesystem::path& path,
                                                 const std::string& key, const std::string& value);

/// Returns the file's scalars, by their keys joined with dots. A section has an entry too, with no
/// text. Throws std::invalid_argument for a repeated key, a list, or a file that exceeds the limits
/// on size, depth or aliases.
std::map<std::string, YamlValue> read_yaml(const std::filesystem::path& path);

}  // namespace autotrainer
