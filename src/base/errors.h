#pragma once

// Declares helpers that validate arguments and recognize out-of-memory errors.

#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Throws std::invalid_argument (ValueError in Python) unless `condition` holds.
inline void require(bool condition, const std::string& message) {
  if (!condition) {
    throw std::invalid_argument(message);
  }
}

/// Returns the position of `value` in `valid`, ignoring letter case. Throws if it is absent,
/// listing the valid values.
std::size_t choose(std::string_view what, std::string_view value,
                   std::span<const std::string_view> valid);

/// Returns whether an error's text says that a host or device allocation failed.
bool is_out_of_memory(std::string_view message);

}  // namespace autotrainer
#pragma GCC visibility pop
