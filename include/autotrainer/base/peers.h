#pragma once

// Lets code that does not depend on torch exchange messages between the ranks of a job.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// A channel to the other ranks, whichever language holds the process group. The default value
/// describes a single process.
struct Peers {
  int rank = 0;
  int size = 1;
  /// Sends a message and returns every rank's, in rank order. All ranks must call it.
  std::function<std::vector<std::string>(const std::string&)> all_gather =
      [](const std::string& message) { return std::vector{message}; };
};

/// Runs `work` on every rank and returns the smallest result. If it throws on one rank it throws on
/// all, so that none is left waiting.
std::int64_t least_of(const Peers& peers, const std::function<std::int64_t()>& work);

/// Throws on every rank, naming the first difference, unless all have the same `layout`. The layout
/// has a line for each of a model's tensors.
void require_same_model(const Peers& peers, const std::string& layout);

}  // namespace autotrainer
#pragma GCC visibility pop
