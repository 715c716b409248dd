// Checks that a model can be distributed over ranks, and that the ranks' loaders agree.

#include "plan/spreading.h"

#include <algorithm>

#include "base/errors.h"
#include "base/format.h"
#include "base/text.h"

namespace autotrainer {

std::string spread_obstacle_of(bool is_spread, bool is_trainable) {
  if (is_spread) {
    return "it is spread over the ranks already";
  }
  return is_trainable ? "" : "it has no trainable parameter";
}

std::optional<Finding> check_outside_parameters(std::int64_t count) {
  if (count == 0) {
    return std::nullopt;
  }
  return Finding{.code = "outside",
                 .severity = Severity::warning,
                 .message = fmt::format("the optimizer has {} outside this model, which the ranks "
                                        "do not average",
                                        count_of(count, "parameter")),
                 .remedy = "Make them part of the model, or prepare the module that holds them."};
}

void require_same_length(const Peers& peers, std::int64_t length) {
  const auto lengths = peers.all_gather(std::to_string(length));
  for (std::size_t rank = 0; rank < lengths.size(); ++rank) {
    require(lengths[rank] == lengths.front(),
            fmt::format("The ranks' loaders differ in length: {} on rank 0, {} on rank {}. Give "
                        "every rank the whole data, which prepare then splits; or, if you split it "
                        "yourself, leave the loader out of prepare.",
                        lengths.front(), lengths[rank], rank));
  }
}

std::optional<Finding> check_same_selection(const Peers& peers, const std::string& selection) {
  const auto digests = peers.all_gather(digest(selection));
  if (std::ranges::count(digests, digests.front()) == peers.size) {
    return std::nullopt;
  }
  return Finding{.code = "selection",
                 .severity = Severity::warning,
                 .message =
                     "the ranks' loaders draw from different samples, so some are never "
                     "seen, and one rank may train on another's validation data",
                 .remedy =
                     "Seed the split alike on every rank; or, if you split the data among "
                     "the ranks yourself, leave the loader out of prepare."};
}

}  // namespace autotrainer
