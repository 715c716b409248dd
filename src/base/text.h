#pragma once

// Declares helpers that split, parse, format and hash strings.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

std::string lowercase(std::string_view text);
std::string trim(std::string_view text);
bool contains(std::string_view text, std::string_view part);
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// Parses all of `text` as an integer, ignoring surrounding space. Returns no value on failure.
std::optional<std::int64_t> parse_integer(std::string_view text);

/// Returns the first line that is not blank, shortened to fit a report.
std::string first_line(std::string_view text);

/// Formats a size in bytes, as in "64 MiB" or "23.5 GiB".
std::string format_bytes(std::int64_t bytes);

/// Formats a count with its noun, as in "1 core" or "2 cores".
std::string count_of(std::int64_t count, std::string_view noun);

/// Returns a hash of sixteen hex digits that is the same in every process and release. It is not
/// cryptographic.
std::string digest(std::string_view text);

}  // namespace autotrainer
#pragma GCC visibility pop
