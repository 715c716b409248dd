#pragma once

// Declares the search for faster settings that all ranks of a job run together.

#include "autotrainer/base/peers.h"
#include "autotrainer/search/store.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Runs `search_cached` on every rank at once. Rank 0 decides, and the others mirror each of its
/// trials on their own subject. So a trial lasts as long as on the slowest rank, competes for the
/// node as training will, and fails if it fails anywhere. All ranks return the same report, or all
/// throw.
Report search_jointly(const Peers& peers, Subject& subject, const SearchSpace& space,
                      const SearchOptions& options, const Log& log, Clock clock = steady_seconds);

}  // namespace autotrainer
#pragma GCC visibility pop
