// Matches a user's choice against the valid values, and recognizes out-of-memory errors.

#include "base/errors.h"

#include <algorithm>
#include <array>

#include "base/format.h"
#include "base/text.h"

namespace autotrainer {

std::size_t choose(std::string_view what, std::string_view value,
                   std::span<const std::string_view> valid) {
  const auto found = std::ranges::find(valid, lowercase(trim(value)), lowercase);
  if (found == valid.end()) {
    throw std::invalid_argument(fmt::format("Unknown {} '{}'. Use one of: {}.", what, value,
                                            join({valid.begin(), valid.end()}, ", ")));
  }
  return static_cast<std::size_t>(found - valid.begin());
}

bool is_out_of_memory(std::string_view message) {
  // Only the CUDA allocator has an exception type; cuBLAS, cuDNN and the host give plain errors.
  constexpr std::array<std::string_view, 7> kSigns = {
      "out of memory",       "outofmemoryerror", "memoryerror",      "can't allocate memory",
      "status_alloc_failed", "bad_alloc",        "allocation_failed"};
  const auto text = lowercase(message);
  return std::ranges::any_of(kSigns, [&](auto sign) { return contains(text, sign); });
}

}  // namespace autotrainer
