#pragma once

// Declares the checks that C++ and Python make before they distribute a model and its data over
// ranks.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/base/finding.h"
#include "autotrainer/base/log.h"
#include "autotrainer/base/peers.h"

#pragma GCC visibility push(default)
namespace autotrainer {

inline constexpr const char* kMeasureFirst =
    "autotune and auto_bs measure the plain model, and this one is spread over ranks already. Ask "
    "for them in the first call of prepare, with the model as it was built.";

inline constexpr const char* kShardedBranches =
    "The ranks have used different parameters of a sharded model, which would mix up their weights "
    "and gradients. Take the same branches on every rank, or use DDP with find_unused_parameters.";

inline constexpr const char* kOwnStatistics =
    "batch norm uses each rank's own statistics, as under stock DDP, so a step differs from that "
    "of one process";

inline constexpr const char* kUnevenLastStep =
    "an epoch's last step does not divide among the ranks. In a loop of your own their batches "
    "count alike, and a rank with none repeats another's; drop_last leaves that step out";

/// Returns the error for a parameter that a model got after it was sharded.
std::string describe_unsharded(const std::string& name);

/// Returns our own words for NCCL's error that two ranks share a GPU, and nothing for another
/// error.
std::optional<std::string> explain_shared_gpu(const std::string& error);

/// Returns why the model cannot be distributed, or an empty string, for Traits::spread_obstacle.
std::string spread_obstacle_of(bool is_spread, bool is_trainable);

/// Returns a warning if the optimizer has `count` > 0 trained parameters that the model lacks.
std::optional<Finding> check_outside_parameters(std::int64_t count);

/// Throws on every rank unless all have `length` samples or batches to split.
void require_same_length(const Peers& peers, std::int64_t length);

/// How the samples that the ranks draw, with the same random numbers, relate to each other.
enum class Draws : std::uint8_t {
  same,       ///< All ranks draw the same samples in the same order.
  shares,     ///< Each rank draws a share of its own.
  crossing,   ///< Each rank draws about a share's worth, but the shares overlap.
  unrelated,  ///< The ranks draw from the same samples, but not alike.
};

/// The start of what one rank draws in an epoch.
struct Drawn {
  std::vector<std::string> samples;  ///< A short name for each sample, such as its index.
  std::int64_t total = 0;            ///< The number in the whole epoch, or 0 if that is unknown.
  std::int64_t population = 0;       ///< The number that it draws from, or 0 if that is unknown.
};

/// Compares what the ranks draw. All ranks must call it, and get the same answer.
Draws compare_draws(const Peers& peers, const Drawn& own);

/// Returns what to tell the user of a loader whose `part`, its sampler or data set, draws like
/// this. `is_known` says whether the names told samples apart across all of the data.
Finding describe_draws(Draws draws, const std::string& part, bool is_known);

/// Returns the most steps that any rank's share has, and warns if others have fewer.
std::int64_t longest_share(const Peers& peers, std::int64_t steps, const Log& log);

}  // namespace autotrainer
#pragma GCC visibility pop
