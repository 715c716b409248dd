// Counts a run's steps, and thins out the history of their times as it grows.

#include "search/live/step_counter.h"

#include <algorithm>

namespace autotrainer {

double StepCounter::add(std::int64_t steps, double now) {
  constexpr std::int64_t kPoints = 128;
  if (steps_ == 0) {
    first_time_ = last_time_ = now;
  }
  steps_ += steps;
  const double passed = now - std::exchange(last_time_, now);
  if (marks_.empty() || steps_ - marks_.back().first > steps_ / kPoints) {
    marks_.emplace_back(steps_, now);
  }
  if (std::ssize(marks_) > 2 * kPoints) {  // The early marks lie closer than a chart can show.
    auto kept = marks_.front().first - steps_;
    std::erase_if(marks_, [&](auto& mark) {
      const bool is_close = mark.first - kept <= steps_ / kPoints;
      kept = is_close ? kept : mark.first;
      return is_close;
    });
  }
  return passed / static_cast<double>(std::max<std::int64_t>(steps, 1));
}

std::vector<std::pair<std::int64_t, double>> StepCounter::history() const {
  std::vector<std::pair<std::int64_t, double>> points;
  for (std::size_t i = 1; i < marks_.size(); ++i) {
    const auto steps = static_cast<double>(marks_[i].first - marks_[i - 1].first);
    points.emplace_back(marks_[i].first, (marks_[i].second - marks_[i - 1].second) / steps);
  }
  return points;
}

}  // namespace autotrainer
