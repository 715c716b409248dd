#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace autotrainer {

std::string lowercase(std::string_view text);
std::string trim(std::string_view text);
bool contains(std::string_view text, std::string_view part);
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// The whole of `text` as an integer, ignoring surrounding space.
std::optional<std::int64_t> parse_integer(std::string_view text);

/// The first line that is not blank, cut to fit a report.
std::string first_line(std::string_view text);

/// "64 MiB", "23.5 GiB".
std::string format_bytes(std::int64_t bytes);

/// "1 core", "2 cores".
std::string count_of(std::int64_t count, std::string_view noun);

/// Sixteen hex digits that are the same in every process and release. Not cryptographic.
std::string digest(std::string_view text);

}  // namespace autotrainer
