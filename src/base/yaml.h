#pragma once

// YAML as people type it, with errors that name the file and the line.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace autotrainer {

struct YamlValue {
  std::string text = {};   ///< Empty for a key without a value.
  std::string where = {};  ///< "config.yaml, line 3".

  /// These throw, with `key` and the place.
  double number(const std::string& key) const;
  std::int64_t whole(const std::string& key) const;
  bool truth(const std::string& key) const;
  std::size_t choice(const std::string& key, const std::vector<std::string>& valid) const;
  [[noreturn]] void refuse(const std::string& why) const;
};

/// The choice that the fewest edits make of `word`.
std::string nearest(const std::string& word, const std::vector<std::string>& choices);

/// The file's scalars, by their keys joined with dots. A section has an entry too, with no text.
/// Throws std::invalid_argument for a repeated key, a list, or a file past the limits.
std::map<std::string, YamlValue> read_yaml(const std::filesystem::path& path);

}  // namespace autotrainer
