#pragma once

// The on-disk cache of search results, which lets a later run skip the same search.

#include <cstdint>
#include <filesystem>
#include <string>

#include "autotrainer/base/environment.h"
#include "autotrainer/search/step_search.h"

#pragma GCC visibility push(default)
namespace autotrainer {

enum class Cache : std::uint8_t { use, off, refresh };

/// Returns the cache's folder: AUTOTRAINER_CACHE_DIR, or else `autotrainer` in the XDG cache.
std::filesystem::path cache_folder(const Environment& environment = Environment::current());

struct SearchOptions {
  Budget budget = "balanced";
  Cache cache = Cache::use;
  /// The cache key's description of the model's structure, shapes and types, the loss, the
  /// optimizer's kind and torch's version. The hardware and the options are added to it.
  std::string workload = {};
  std::filesystem::path folder = cache_folder();
};

/// Returns the stored report of the same search if its winner still agrees with the baseline, or
/// else runs `search_step`. It logs the report, and stores it unless it is in doubt. A cache that
/// cannot be read or written is named in a warning, and is never an error.
Report search_cached(Subject& subject, const SearchSpace& space, const SearchOptions& options,
                     const Log& log, Clock clock = steady_seconds);

}  // namespace autotrainer
#pragma GCC visibility pop
