// Tracks which ranks have reached a rendezvous, and words the messages about missing or unexpected
// ranks.

#include "launch/rank_registry.h"

#include <algorithm>
#include <stdexcept>

#include "autotrainer/system/network.h"
#include "base/format.h"
#include "base/text.h"

namespace autotrainer {
namespace {

constexpr const char* kAnotherPort =
    "Set AUTOTRAINER_PORT, or MASTER_PORT if that is set, to a free port on every rank.";

/// Names the missing ranks, as in "rank 2" or "ranks 1, 4-7".
std::string name_absentees(const std::vector<bool>& present) {
  std::vector<std::string> runs;
  for (auto first = std::ranges::find(present, false); first != present.end();) {
    const auto end = std::find(first, present.end(), true);
    const auto low = first - present.begin();
    runs.push_back(end - first == 1 ? std::to_string(low)
                                    : fmt::format("{}-{}", low, low + (end - first) - 1));
    first = std::find(end, present.end(), false);
  }
  return (std::ranges::count(present, false) == 1 ? "rank " : "ranks ") + join(runs, ", ");
}

}  // namespace

std::string RankRegistry::host() const {
  return job_.on_loopback() && !job_.agent_store ? kLoopback : job_.master_addr;
}

std::string RankRegistry::address() const { return fmt::format("{}:{}", host(), job_.master_port); }

std::string RankRegistry::entry() const {
  return fmt::format("{}/{} ", job_.rank, job_.world_size);
}

bool RankRegistry::read(const std::string& entries) {
  present_.assign(job_.world_size, false);
  for (const auto& entry : split(trim(entries), ' ')) {
    const auto rank = parse_integer(entry.substr(0, entry.find('/'))).value_or(-1);
    const bool is_ours =
        rank >= 0 && rank < job_.world_size && entry == fmt::format("{}/{}", rank, job_.world_size);
    if (!is_ours || present_[rank]) {
      throw std::runtime_error(fmt::format(
          "Rank {} of {} met {} rank {} at {}. Either two jobs use that port, or RANK and "
          "WORLD_SIZE are wrong on one rank. {}",
          job_.rank, job_.world_size, is_ours ? "a second" : "the stranger", entry, address(),
          kAnotherPort));
    }
    present_[rank] = true;
  }
  return std::ranges::count(present_, false) == 0;
}

Finding RankRegistry::waiting(int seconds, const std::string& obstacle) const {
  const std::string listener = job_.agent_store ? "torchrun's store" : "rank 0";
  const auto absent = present_.empty() ? listener : name_absentees(present_);
  const auto cause =
      obstacle.empty() ? "" : fmt::format("; {} does not answer ({})", listener, obstacle);
  return {.code = "rendezvous",
          .severity = Severity::warning,
          .message = fmt::format("Rank {} of {} has waited {} s at {} for {}{}", job_.rank,
                                 job_.world_size, seconds, address(), absent, cause),
          .remedy =
              "Check that every rank is running, calls prepare() and can reach that address "
              "(MASTER_ADDR, MASTER_PORT). AUTOTRAINER_TIMEOUT sets the seconds to wait."};
}

Finding RankRegistry::cannot_listen(const std::string& cause) const {
  return {.code = "rendezvous",
          .severity = Severity::failure,
          .message = fmt::format("Rank 0 cannot listen at {}: {}", address(), cause),
          .remedy = kAnotherPort};
}

}  // namespace autotrainer
