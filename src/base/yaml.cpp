// Parses a YAML file into dotted keys and scalar values, and converts the values to numbers,
// booleans and choices. Errors name the file and the line. yaml-cpp does all decoding.

#include "base/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <regex>
#include <sstream>
#include <tuple>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/json.h"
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
  YAML::Mark last_scalar;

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
    last_scalar = mark;
    if (!is_whole_text(text)) {
      at(mark).refuse(fmt::format("{} has a letter that is not UTF-8. Save the file as UTF-8",
                                  first_line(dump(text))));
    }
    if (sections_.empty()) {
      at(mark).refuse("this is no 'key: value'. Put a colon and a space after the key");
    }
    if (anchor != YAML::NullAnchor) {
      anchors_[anchor] = text;
    }
    if (key_) {
      entries.at(*key_).text = text;
      entries.at(*key_).offset = mark.pos;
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

/// Returns whether a quote is never closed, and so swallows the rest of the file. The parser tells
/// that only if the last line has no end, so one is added.
bool has_open_quote(const std::string& text) {
  try {
    YAML::Load(text + "####");
  } catch (const YAML::Exception& fault) {
    return fault.msg == YAML::ErrorMsg::EOF_IN_SCALAR;
  }
  return false;
}

std::string read_yaml_bytes(const std::filesystem::path& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  require(error || size <= kMostBytes, fmt::format("{} is larger than {} KiB. Give the right file.",
                                                   path.string(), kMostBytes >> 10));
  const auto bytes = read_file(path);
  require(bytes.has_value(),
          fmt::format("{} is no file that can be read. Check the path.", path.string()));
  return bytes.value_or("");
}

Entries parse_yaml(const std::string& text, const std::string& file) {
  refuse_tabs(text, file);
  Collector collector(file);
  try {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    // Read at most two documents: a stray comma makes the parser report empty ones for ever.
    for (int i = 0; i < 2 && parser.HandleNextDocument(collector); ++i) {
    }
    require(!parser, file + " goes on after its settings. Keep one YAML document.");
  } catch (const YAML::Exception& fault) {
    auto why = fault.msg + ". Check the indentation, colons and quotes";
    std::erase(why, '\0');  // The parser may quote one, at which the message would end.
    collector.at(fault.mark).refuse(why);
  }
  if (has_open_quote(text)) {
    collector.at(collector.last_scalar).refuse("a quote is opened here. Close it");
  }
  return std::move(collector.entries);
}

/// Returns the text's entries, or none if it cannot be parsed.
Entries entries_in(const std::string& text) {
  try {
    return parse_yaml(text, "");
  } catch (const std::invalid_argument&) {
    return {};
  }
}

/// Returns the bytes with a line feed for each carriage return that stands alone. yaml-cpp ends no
/// line there, and would take what follows for part of a comment. Such a byte may also belong to a
/// letter, so the change is made only if it cannot have altered a key or a value.
std::string with_line_feeds(const std::string& bytes, const std::string& file) {
  auto fed = std::regex_replace(bytes, std::regex(R"(\r(?!\x00{0,3}\n))"), "\n");
  const auto is_intact = [&](const std::string& text) {
    return std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; }) ||
           contains(bytes, text);
  };
  const auto entries = parse_yaml(fed, file);
  if (std::ranges::all_of(entries, [&](auto& entry) {
        return is_intact(entry.first) && is_intact(entry.second.text);
      })) {
    return fed;
  }
  require(entries_in(bytes).size() == entries.size(),
          file + " has lines that end in a carriage return alone. Save it with LF or CRLF.");
  return bytes;
}

/// Returns whether the parser finds just these keys and values in the text.
bool reads_as(const std::string& text, const Entries& wanted) {
  return std::ranges::equal(entries_in(text), wanted, [](auto& found, auto& entry) {
    return found.first == entry.first && found.second.text == entry.second.text;
  });
}

/// Returns the text with `value` in place of the key's old one, or on a new last line. It is a
/// guess, which the caller must check by parsing it.
std::string edited_in_place(std::string text, const Entries& entries, const std::string& key,
                            const std::string& value) {
  if (!entries.contains(key)) {
    const auto* end = contains(text, "\r\n") ? "\r\n" : "\n";
    return fmt::format("{}{}{}: {}{}", text, text.empty() || text.ends_with('\n') ? "" : end, key,
                       value, end);
  }
  const auto& old = entries.at(key);
  if (old.text.empty()) {
    const auto start = text.rfind(key + ":", old.offset);
    return start == std::string::npos ? text : text.insert(start + key.size() + 1, " " + value);
  }
  const auto start = text.find(old.text, old.offset);
  if (start == std::string::npos || start == 0) {
    return text;
  }
  const std::size_t quotes = text[start - 1] == '"' || text[start - 1] == '\'' ? 1 : 0;
  return text.replace(start - quotes, old.text.size() + (2 * quotes), value);
}

/// Emits a node with its quoted scalars quoted again, which yaml-cpp's own `<<` does not do. Other
/// readers would take '1.10' or 'no' for another type.
void emit_quoted(YAML::Emitter& yaml, const YAML::Node& node) {
  if (!node.IsMap()) {
    yaml << (node.Tag() == "!" ? YAML::DoubleQuoted : YAML::Auto) << node;
    return;
  }
  yaml << YAML::BeginMap;
  for (const auto& entry : node) {
    emit_quoted(yaml, entry.first);
    emit_quoted(yaml, entry.second);
  }
  yaml << YAML::EndMap;
}

/// Returns the text as yaml-cpp writes it, with the key set: in UTF-8, and without comments.
std::string emitted_anew(const std::string& text, const std::string& key,
                         const std::string& value) {
  auto root = YAML::Load(text);
  root.remove(key);  // Assigning to it would change its aliases too.
  root[key] = value;
  YAML::Emitter yaml;
  emit_quoted(yaml, root);
  return fmt::format("{}\n", yaml.c_str());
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
  auto entries = parse_yaml(with_line_feeds(read_yaml_bytes(path), path.string()), path.string());
  for (auto& [key, value] : entries) {
    value.text = trim(value.text);
  }
  return entries;
}

std::optional<std::filesystem::path> set_in_yaml(const std::filesystem::path& path,
                                                 const std::string& key, const std::string& value) {
  const auto bytes = read_yaml_bytes(path);
  const auto text = with_line_feeds(bytes, path.string());
  auto entries = parse_yaml(text, path.string());
  const auto edited = edited_in_place(text, entries, key, value);
  entries[key].text = value;
  if (reads_as(edited, entries)) {
    write_file(path, edited);
    return std::nullopt;
  }
  const auto emitted = emitted_anew(text, key, value);
  require(reads_as(emitted, entries),
          fmt::format("{} cannot be rewritten without loss. Put '{}: {}' in it by hand.",
                      path.string(), key, value));
  std::optional<std::filesystem::path> copy;
  if (contains(bytes, "#")) {
    copy = write_new_file(path.parent_path(), path.filename().string(), ".previous", bytes);
  }
  write_file(path, emitted);
  return copy;
}

}  // namespace autotrainer
