// Finds the largest batch size that fits in memory by doubling and bisection, and applies the
// headroom of `auto_bs`.

#include "autotrainer/search/batch_search.h"

#include <algorithm>

#include "base/errors.h"
#include "base/format.h"
#include "base/text.h"

namespace autotrainer {

std::string no_batch_fits(const std::string& cause) {
  return fmt::format(
      "Memory runs out even with a batch of 1{}. Use a smaller model or input, lower precision or "
      "a device with more memory.",
      cause.empty() ? "" : fmt::format(" ({})", first_line(cause)));
}

std::int64_t largest_batch(const FitsInMemory& fits, std::int64_t start, std::int64_t most) {
  require(start >= 1 && start <= most,
          fmt::format("The batch size search would go from {} to {}. Start at 1 or more, and give "
                      "a max_bs that is no smaller.",
                      start, most));
  std::int64_t good = 0;
  std::int64_t size = start;
  while (fits(size)) {
    if (size == most) {
      return most;
    }
    good = size;
    size = size > most / 2 ? most : 2 * size;
  }
  for (std::int64_t bad = size; bad - good > 1;) {
    const auto middle = good + ((bad - good) / 2);
    (fits(middle) ? good : bad) = middle;
  }
  if (good == 0) {
    throw std::runtime_error(no_batch_fits());
  }
  return good;
}

BatchGrowth grow_batch(const FitsInMemory& fits, std::int64_t current, std::int64_t most,
                       std::int64_t samples, const Peers& peers) {
  require(most >= 1, fmt::format("max_bs is {}. Give 1 or more.", most));
  const auto limit = least_of(peers, [&] { return std::min(most, samples); });
  if (limit <= current) {
    return {.size = current,
            .message = fmt::format("auto_bs keeps the batch size at {}: max_bs or the data allow "
                                   "no more",
                                   current)};
  }
  // Probing a quarter past the limit shows whether the limit itself leaves the headroom.
  const auto largest =
      least_of(peers, [&] { return largest_batch(fits, current, limit + ((limit + 3) / 4)); });
  const auto size = std::clamp(largest * 4 / 5, std::min(current, largest), limit);
  return {.size = size,
          .message = fmt::format("auto_bs: batch size {} -> {}; the learning rate is unchanged",
                                 current, size)};
}

}  // namespace autotrainer
