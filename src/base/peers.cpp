// Makes the ranks of a job agree on a number, and checks that they have the same model.

#include "autotrainer/base/peers.h"

#include <algorithm>
#include <stdexcept>

#include "base/format.h"
#include "base/json.h"
#include "base/text.h"

namespace autotrainer {

std::int64_t least_of(const Peers& peers, const std::function<std::int64_t()>& work) {
  std::int64_t least = 0;
  try {
    least = work();
  } catch (const std::exception& error) {
    const auto failure = fmt::format("Rank {} failed: {}", peers.rank, first_line(error.what()));
    peers.all_gather(dump({{"error", failure}}));
    throw;
  }
  for (const auto& message : peers.all_gather(dump({{"result", least}}))) {
    const auto outcome = Json::parse(message);
    if (outcome.contains("error")) {
      throw std::runtime_error(outcome["error"].get<std::string>());
    }
    least = std::min(least, outcome["result"].get<std::int64_t>());
  }
  return least;
}

void require_same_model(const Peers& peers, const std::string& layout) {
  const auto digests = peers.all_gather(digest(layout));
  const auto odd = std::ranges::find_if(digests, [&](auto& each) { return each != digests[0]; }) -
                   digests.begin();
  if (odd == peers.size) {
    return;
  }
  const auto layouts = peers.all_gather(peers.rank == 0 || peers.rank == odd ? layout : "");
  const auto ours = split(trim(layouts[0]) + "\nnothing more", '\n');
  const auto theirs = split(trim(layouts[odd]) + "\nnothing more", '\n');
  const auto [here, there] = std::ranges::mismatch(ours, theirs);
  throw std::invalid_argument(fmt::format(
      "The ranks have different models: rank 0 has {} where rank {} has {}. Build the same on all.",
      *here, odd, *there));
}

}  // namespace autotrainer
