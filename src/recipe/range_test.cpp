// Runs the learning-rate range test, and picks a rate from its smoothed losses.

#include "autotrainer/recipe/range_test.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "autotrainer/base/statistics.h"
#include "base/errors.h"
#include "base/format.h"

namespace autotrainer {
namespace {

/// Returns a centred mean of the losses, which does not lag behind the rate as a running one would.
std::vector<double> smoothed(std::span<const double> losses, std::size_t reach) {
  std::vector<double> smooth;
  for (std::size_t i = 0; i < losses.size(); ++i) {
    const auto first = i - std::min(i, reach);
    const auto part = losses.subspan(first, std::min(losses.size(), i + reach + 1) - first);
    smooth.push_back(std::reduce(part.begin(), part.end()) / static_cast<double>(part.size()));
  }
  return smooth;
}

/// Returns how much one batch's loss differs from the next's.
double noise_of(std::span<const double> losses) {
  std::vector<double> gaps;
  for (std::size_t i = 1; i < losses.size(); ++i) {
    gaps.push_back(std::abs(losses[i] - losses[i - 1]));
  }
  return median(gaps);
}

}  // namespace

FoundRate range_test(const std::function<double(double)>& step, const RangeOptions& options,
                     double fallback) {
  constexpr double kBlownUp = 10;
  constexpr double kBackOff = 5;
  const auto [least, most, count] = options;
  require(least > 0 && least < most && std::isfinite(most),
          fmt::format("min_lr is {} and max_lr {}. Give 0 < min_lr < max_lr.", least, most));
  require(count >= 2, fmt::format("num_iters is {}. Give 2 or more.", count));
  const auto rate = [&](double i) {
    return options.min_lr * std::pow(options.max_lr / options.min_lr, i / (options.num_iters - 1));
  };
  std::vector<double> losses;
  while (std::ssize(losses) < count) {
    const double loss = step(rate(static_cast<double>(losses.size())));
    const double usual = losses.size() < 5 ? INFINITY : std::abs(median(losses)) + noise_of(losses);
    if (!std::isfinite(loss) || loss > kBlownUp * usual) {
      break;
    }
    losses.push_back(loss);
  }
  require(
      !losses.empty(),
      "The loss is NaN or infinite before any training. Check the model and the loss function.");
  const std::size_t reach = std::max(1, count / 25);
  const auto smooth = smoothed(losses, reach);
  const auto lowest = std::ranges::min_element(smooth);
  const auto start = std::span(losses).first(1 + (losses.size() / 4));
  const double gain = median({start.begin(), start.end()}) - *lowest;
  const double last_sound = rate(static_cast<double>(losses.size() - 1));
  if (gain <= 3 * noise_of(losses) / std::sqrt((2.0 * static_cast<double>(reach)) + 1)) {
    return {.lr = std::max(least, std::min(fallback, last_sound / kBackOff)),
            .reason = "the loss did not clearly fall at any rate"};
  }
  // The first rate that comes close: beyond it the curve is flat, and its lowest point is luck.
  const auto near =
      std::ranges::find_if(smooth, [&](double l) { return l <= *lowest + (gain / 20); });
  const double best = rate(static_cast<double>(near - smooth.begin()));
  return {
      .lr = std::max(least, best / kBackOff),
      .reason = fmt::format("a fifth of {:.2g}, where the range test's loss bottomed out", best)};
}

}  // namespace autotrainer
