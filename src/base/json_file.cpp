// Bounds the size and shape of stored JSON before it is built, so that a wrong file fails quickly.

#include "base/json_file.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/text.h"

namespace autotrainer {
namespace {

constexpr std::uintmax_t kMostJsonBytes = 64 << 20;
constexpr std::ptrdiff_t kMostJsonValues = 1'000'000;
constexpr int kMostJsonDepth = 8;
constexpr std::size_t kMostJsonKeys = 256;  // Finding a key takes time in proportion to them.

/// Checks the text's shape in a pass that keeps no value. A pass that both checks and keeps them
/// would take quadratic time in this library.
void check_json_shape(const std::string& text) {
  using Event = Json::parse_event_t;
  std::array<std::set<std::string>, kMostJsonDepth + 2> keys;
  std::ignore = Json::parse(text, [&](int depth, Event event, const Json& value) {
    if (depth > kMostJsonDepth) {
      throw std::invalid_argument("it is nested too deeply");
    }
    if (event == Event::object_start) {
      keys.at(depth + 1).clear();
    } else if (event == Event::key && !keys.at(depth).insert(value.get<std::string>()).second) {
      throw std::invalid_argument(fmt::format("the key {} is repeated", first_line(dump(value))));
    } else if (keys.at(depth).size() > kMostJsonKeys) {
      throw std::invalid_argument("it has too many keys");
    }
    return false;
  });
}

}  // namespace

std::string read_json_text(const std::filesystem::path& path, const std::string& remedy) {
  std::error_code error;
  auto text = file_size(path, error) <= kMostJsonBytes ? read_file(path) : std::nullopt;
  require(text.has_value(), fmt::format("{} is no file of up to {} that can be read. {}",
                                        path.string(), format_bytes(kMostJsonBytes), remedy));
  return std::move(text).value_or("");
}

Json parse_stored(const std::string& text) {
  require(std::ranges::count(text, ',') < kMostJsonValues, "it has too many values");
  check_json_shape(text);
  auto json = Json::parse(text);
  require(json.is_object(), fmt::format("it is a JSON {}, and no object", json.type_name()));
  return json;
}

}  // namespace autotrainer
