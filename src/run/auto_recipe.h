#pragma once

// The recipe that Python's `auto` and `train` choose without a search, and their reasons for it.

#include <functional>
#include <optional>
#include <string>

#include "autotrainer/base/peers.h"
#include "autotrainer/recipe/range_test.h"
#include "autotrainer/recipe/recipe.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// What the caller asked for. Whatever is unset is chosen.
struct AutoRequest {
  int epochs = 10;
  std::optional<double> lr = {};
  double weight_decay = standard_recipe().weight_decay;
  bool sanity = true;  ///< Whether to check samples of the data.
};

/// Throws unless every member is in its range.
void validate(const AutoRequest& request);

/// Returns the standard recipe for the named optimizer, by default AdamW, and logs the choices.
/// Without a rate in the request, `find_lr` runs on every rank, and all take rank 0's result.
Recipe choose_auto_recipe(const AutoRequest& request, const std::optional<std::string>& optimizer,
                          const std::function<FoundRate(const Recipe&)>& find_lr,
                          const Peers& peers, const Log& log);

/// Returns the standard recipe for the caller's own optimizer, of that class and rate, and logs it.
Recipe adopt_optimizer(const AutoRequest& request, const std::string& name, double lr,
                       const Log& log);

/// Logs the schedule over so many steps. With 0 steps there is none.
void announce_schedule(bool wanted, std::int64_t steps, const Log& log);

}  // namespace autotrainer
#pragma GCC visibility pop
