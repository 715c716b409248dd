#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace autotrainer {

/// The entry for `node` in one of SLURM's lists, such as "2(x3),1".
std::optional<int> count_on_node(const std::string& counts, std::int64_t node);

}  // namespace autotrainer
