#pragma once

// Carries rank 0's orders to the other ranks, without a collective that could leave one waiting.
//
// Rank 0 posts its orders at a step of an optimizer, and all ranks follow them at that optimizer's
// next step. Averaging the gradients lies between the two, so the orders are there by then. A rank
// that misses them posts a halt in their place. The first post under a key stands, so the ranks
// always agree on what an optimizer does at each of its steps.

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>

#include "autotrainer/search/experiment.h"
#include "search/tuner/site.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A key-value store that all ranks share.
struct RankStore {
  int rank = 0;
  int size = 1;
  /// Stores the value unless the key has one. Returns the key's value.
  std::function<std::string(const std::string& key, const std::string& value)> propose = {};
  /// Returns the key's value, if it has one by now.
  std::function<std::optional<std::string>(const std::string& key)> read = {};
  double patience_seconds = 5;  ///< How long a rank waits for orders before it posts a halt.
};

/// The orders for all sites at one step.
struct Instructions {
  static constexpr std::int64_t kForever = std::numeric_limits<std::int64_t>::max();

  std::int64_t serial = 0;
  std::map<std::string, Orders> orders = {};  ///< By the key of each site.
  bool is_watching = false;                   ///< Whether the phases of each step are timed.
  std::int64_t rest = 0;  ///< The next steps of this optimizer that are only counted.
};

/// The result of a check on all ranks.
struct JointCheck {
  bool is_complete = false;
  std::optional<TrialError> error = {};
};

class OrderLink {
 public:
  /// `name` keeps the keys of this link apart from those of others.
  OrderLink(RankStore store, std::string name);

  int rank() const { return store_.rank; }

  /// Returns the text that the first rank to get here has offered.
  std::string agree_on(const std::string& topic, const std::string& text) const;

  /// Posts rank 0's `next` instructions, and returns those of this optimizer's previous exchange.
  /// There are none at its first exchange, and none after a halt.
  std::optional<Instructions> exchange(const std::string& optimizer, const Instructions& next);
  bool is_halted(const std::string& optimizer) const;

  void post_check(int number, const std::optional<TrialError>& error) const;
  JointCheck read_check(int number) const;

 private:
  struct Channel {
    std::int64_t exchanges = 0;
    std::string posted = {};  ///< On rank 0, what stands under the last key.
    bool is_halted = false;
  };

  std::string await(const std::string& key) const;

  RankStore store_;
  std::string name_;
  std::map<std::string, Channel> channels_;
};

}  // namespace autotrainer
#pragma GCC visibility pop
