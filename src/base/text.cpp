// Implements the library's helpers that split, parse, format and hash strings.

#include "base/text.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/format.h"

namespace autotrainer {

std::string lowercase(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

std::string trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const auto begin = text.find_first_not_of(kSpace);
  if (begin == std::string_view::npos) {
    return {};
  }
  return std::string(text.substr(begin, text.find_last_not_of(kSpace) - begin + 1));
}

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (auto end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  parts.emplace_back(text);
  return parts;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string joined;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    joined.append(i == 0 ? "" : separator).append(parts[i]);
  }
  return joined;
}

std::optional<std::int64_t> parse_integer(std::string_view text) {
  const auto digits = trim(text);
  const char* end = digits.data() + digits.size();
  std::int64_t value = 0;
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  if (error != std::errc() || stop != end) {
    return std::nullopt;
  }
  return value;
}

std::string first_line(std::string_view text) {
  constexpr std::size_t kLongest = 240;
  auto line = trim(split(trim(text), '\n').front());
  if (line.size() <= kLongest) {
    return line;
  }
  auto cut = kLongest;
  while (cut > 0 && (static_cast<unsigned char>(line[cut]) & 0xC0U) == 0x80U) {
    --cut;  // Half a UTF-8 character could not cross into Python or JSON.
  }
  return line.substr(0, cut) + "...";
}

std::string format_bytes(std::int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  if (mebibytes >= 1024) {
    return fmt::format("{:.1f} GiB", mebibytes / 1024);
  }
  return mebibytes >= 1 ? fmt::format("{:.0f} MiB", mebibytes) : count_of(bytes, "byte");
}

std::string count_of(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string digest(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325U;  // The hash is FNV-1a.
  for (const char byte : text) {
    hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3U;
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace autotrainer
