// Parses a YAML file into dotted keys and scalar values, and converts the values to numbers,
// booleans and choices. Errors name the file and the line.

#include "base/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <sstream>
#include <tuple>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/text.h"

namespace autotrainer {
namespace {

constexpr std::uintmax_t kMostBytes = 64 << 10;
constexpr std::size_t kMostDepth = 4;
constexpr int kMostAliases = 32;

using Entries = std::map<std::string, YamlValue>;

/// Collects entries from the parser's events, so that the limits apply without building a tree.
class Collector final : public YAML::EventHandler {
 public:
  explicit Collector(std::string file) : file_(std::move(file)) {}

  Entries entries;

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnSequenceEnd() override {}
  void OnMapEnd() override { sections_.pop_back(); }

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!sections_.empty()) {
      OnScalar(mark, "", anchor, "");
    }
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/,
                       YAML::anchor_t /*anchor*/, YAML::EmitterStyle::value /*style*/) override {
    at(mark).refuse("a list has no meaning here. Write key: value");
  }

  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {
    if (sections_.size() >= kMostDepth || (!sections_.empty() && !key_)) {
      at(mark).refuse(
          fmt::format("this is nested in a key, or more than {} deep. Flatten it", kMostDepth));
    }
    if (sections_.empty() && !entries.empty()) {
      at(mark).refuse("a second document begins here. Keep one YAML document");
    }
    sections_.push_back(key_ ? *key_ + "." : "");
    key_.reset();
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (++aliases_ > kMostAliases || !anchors_.contains(anchor)) {
      at(mark).refuse(fmt::format("at most {} aliases are read, each of one value. Write it out",
                                  kMostAliases));
    }
    OnScalar(mark, "", YAML::NullAnchor, std::string(anchors_.at(anchor)));
  }

  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& text) override {
    if (sections_.empty()) {
      at(mark).refuse("this is no 'key: value'. Put a colon and a space after the key");
    }
    if (anchor != YAML::NullAnchor) {
      anchors_[anchor] = text;
    }
    if (key_) {
      entries.at(*key_).text = trim(text);
      key_.reset();
      return;
    }
    key_ = sections_.back() + text;
    if (!entries.emplace(*key_, at(mark)).second) {
      at(mark).refuse(fmt::format("{} is repeated from {}. Keep one", first_line(*key_),
                                  entries.at(*key_).where));
    }
  }

  YamlValue at(const YAML::Mark& mark) const {
    return {.where = fmt::format("{}, line {}", file_, mark.line + 1)};
  }

 private:
  std::string file_;
  std::vector<std::string> sections_;
  std::optional<std::string> key_;
  std::map<YAML::anchor_t, std::string> anchors_;
  int aliases_ = 0;
};

/// Throws if a line is indented with a tab. The parser would take some tabs for a syntax error on
/// another line, and some for a key.
void refuse_tabs(const std::string& text, const std::string& file) {
  int number = 0;
  for (const auto& line : split(text, '\n')) {
    ++number;
    const auto content = line.find_first_not_of(" \t\r");
    require(content == std::string::npos || line[content] == '#' || line.find('\t') > content,
            fmt::format("{}, line {}: it is indented with a tab. Use spaces.", file, number));
  }
}

std::size_t edits_between(const std::string& from, const std::string& to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    auto diagonal = row[0]++;
    for (std::size_t i = 0; i < to.size(); ++i) {
      const auto replaced = diagonal + (letter == to[i] ? 0 : 1);
      diagonal = std::exchange(row[i + 1], std::min({replaced, row[i] + 1, row[i + 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string nearest(const std::string& word, const std::vector<std::string>& choices) {
  const auto typed = lowercase(first_line(word));
  return std::ranges::min(choices, {}, [&](const std::string& choice) {
    // A user may type part of a name, such as "grad_norm".
    const bool is_part = contains(choice, typed) || contains(typed, choice);
    return std::tuple(!is_part, edits_between(typed, choice), typed.size() != choice.size());
  });
}

std::size_t YamlValue::choice(const std::string& key, const std::vector<std::string>& valid) const {
  const auto found = std::ranges::find(valid, lowercase(text));
  if (found == valid.end()) {
    refuse(fmt::format("{} is '{}'. The nearest choice is {}; all are: {}", key, first_line(text),
                       nearest(text, valid), join(valid, ", ")));
  }
  return static_cast<std::size_t>(found - valid.begin());
}

void YamlValue::refuse(const std::string& why) const {
  throw std::invalid_argument(fmt::format("{}: {}{}", where, why, why.ends_with('.') ? "" : "."));
}

double YamlValue::number(const std::string& key) const {
  auto digits = text.substr(text.starts_with('+') ? 1 : 0);
  std::erase(digits, '_');
  double value = 0;
  const auto* last = digits.data() + digits.size();
  const auto [end, error] = std::from_chars(digits.data(), last, value);
  if (error != std::errc() || end != last || !std::isfinite(value)) {
    refuse(fmt::format("{} is '{}'. Give a number", key, first_line(text)));
  }
  return value;
}

std::int64_t YamlValue::whole(const std::string& key) const {
  const double value = number(key);
  if (value != std::floor(value) || std::abs(value) > 1e9) {
    refuse(fmt::format("{} is {}. Give a whole number of at most 1e9", key, first_line(text)));
  }
  return static_cast<std::int64_t>(value);
}

bool YamlValue::truth(const std::string& key) const {
  const auto is_one_of = [&](std::initializer_list<const char*> words) {
    return std::ranges::count(words, lowercase(text)) > 0;
  };
  const bool yes = is_one_of({"true", "yes", "on", "y", "1"});
  if (!yes && !is_one_of({"false", "no", "off", "n", "0"})) {
    refuse(fmt::format("{} is '{}'. Give true or false", key, first_line(text)));
  }
  return yes;
}

Entries read_yaml(const std::filesystem::path& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  require(error || size <= kMostBytes, fmt::format("{} is larger than {} KiB. Give the right file.",
                                                   path.string(), kMostBytes >> 10));
  const auto bytes = read_file(path);
  require(bytes.has_value(),
          fmt::format("{} is no file that can be read. Check the path.", path.string()));
  auto text = bytes.value_or("");
  if (!contains(text, "\n")) {  // The parser does not end a line at a carriage return alone.
    std::ranges::replace(text, '\r', '\n');
  }
  refuse_tabs(text, path.string());
  Collector collector(path.string());
  try {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    // Read at most two documents: a stray comma makes the parser report empty ones for ever.
    for (int i = 0; i < 2 && parser.HandleNextDocument(collector); ++i) {
    }
    require(!parser, path.string() + " goes on after its settings. Keep one YAML document.");
  } catch (const YAML::Exception& fault) {
    collector.at(fault.mark).refuse(fault.msg + ". Check the indentation, colons and quotes");
  }
  return std::move(collector.entries);
}

}  // namespace autotrainer
