#pragma once

// Declares the parser of SLURM's compressed lists of counts for each node.

#include <cstdint>
#include <optional>
#include <string>

namespace autotrainer {

/// Returns the entry for `node` in one of SLURM's lists of counts, such as "2(x3),1".
std::optional<int> count_on_node(const std::string& counts, std::int64_t node);

}  // namespace autotrainer
