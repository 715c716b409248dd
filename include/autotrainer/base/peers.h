#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace autotrainer {

/// How the core's decisions reach the other ranks, whichever language holds the process group.
/// By default there are none.
struct Peers {
  int rank = 0;
  int size = 1;
  /// Every rank's message, in the order of ranks. All ranks must call it.
  std::function<std::vector<std::string>(const std::string&)> all_gather =
      [](const std::string& message) { return std::vector{message}; };
};

/// The least result of `work` on any rank. If it throws on one rank it throws on all, so that none
/// is left waiting.
std::int64_t least_of(const Peers& peers, const std::function<std::int64_t()>& work);

/// Throws on every rank, naming the first difference, unless all have the same `layout`: a line for
/// each of a model's tensors.
void require_same_model(const Peers& peers, const std::string& layout);

}  // namespace autotrainer
