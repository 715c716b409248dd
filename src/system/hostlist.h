#pragma once

// Expands SLURM's compressed lists of host names.

#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// The limit on a list's hosts, which is more than any cluster has.
inline constexpr int kMostHosts = 100'000;

/// Returns the hosts of a SLURM list such as "node[01-04],gpu7", as `scontrol show hostnames`
/// prints them. Throws if the list is malformed, or before expanding one of more than kMostHosts.
std::vector<std::string> expand_hosts(std::string_view list);

}  // namespace autotrainer
#pragma GCC visibility pop
