// Derives each trial's speedup over the baseline from the timings against successive leaders.

#include "search/standings.h"

#include <cmath>

namespace autotrainer {

void Standings::add(std::size_t row, double over_leader, bool wins) {
  rows_.insert_or_assign(row, Timed{.reference = leader(), .ratio = over_leader});
  if (wins) {
    leaders_.push_back(row);
  }
}

void Standings::confirm(double over_baseline) {
  const double power = std::log(over_baseline) / std::log(speedup(leader()).value_or(1));
  for (std::size_t i = 1; i < leaders_.size(); ++i) {
    auto& ratio = rows_.at(leaders_[i]).ratio;
    ratio = std::pow(ratio, power);
  }
}

void Standings::withdraw(std::optional<double> over_baseline) {
  if (over_baseline) {
    rows_.at(leader()) = {.reference = 0, .ratio = *over_baseline};
  }
  leaders_.pop_back();
}

std::optional<double> Standings::speedup(std::size_t row) const {
  if (row != 0 && !rows_.contains(row)) {
    return std::nullopt;
  }
  double product = 1;
  for (; row != 0; row = rows_.at(row).reference) {
    product *= rows_.at(row).ratio;
  }
  return product;
}

void Standings::qualify(std::size_t row, Status& status, std::string& reason) const {
  if (status == Status::not_faster && speedup(row) > speedup(leader())) {
    status = Status::unconfirmed;
    reason = reason.empty() ? "no clear gain" : "no clear gain: " + reason;
  }
}

}  // namespace autotrainer
