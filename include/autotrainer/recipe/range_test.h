#pragma once

// The range test, which finds a learning rate by training briefly at rising rates.

#include <functional>
#include <string>

#pragma GCC visibility push(default)
namespace autotrainer {

struct RangeOptions {
  double min_lr = 1e-7;
  double max_lr = 1;
  int num_iters = 100;
};

struct FoundRate {
  double lr;
  std::string reason;
};

/// Trains at ever higher rates until the loss blows up, and backs off from where it was lowest.
/// `step` takes one training step at a rate, and returns the loss from before it. Where the loss
/// never falls, the result is `fallback`, kept within the range.
FoundRate range_test(const std::function<double(double lr)>& step, const RangeOptions& options,
                     double fallback = 1e-3);

}  // namespace autotrainer
#pragma GCC visibility pop
