#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "autotrainer/base/environment.h"
#include "autotrainer/search/step_search.h"

namespace autotrainer {

enum class Cache : std::uint8_t { use, off, refresh };

/// AUTOTRAINER_CACHE_DIR, else `autotrainer` in the XDG cache.
std::filesystem::path cache_folder(const Environment& environment = Environment::current());

struct SearchOptions {
  Budget budget = "balanced";
  Cache cache = Cache::use;
  /// The model's structure, shapes and types, the loss, the optimizer's kind and torch's version.
  /// The hardware and the options are added to it.
  std::string workload = {};
  std::filesystem::path folder = cache_folder();
};

/// `search_step`, or the stored result of the same search; either way the report is logged. A
/// cache that cannot be read or written is named in a warning, and is never an error.
Report search_cached(Subject& subject, const SearchSpace& space, const SearchOptions& options,
                     const Log& log, Clock clock = steady_seconds);

}  // namespace autotrainer
