// Implements the turns, the barrier and the stop flag of a search with shared counters.

#include "run/search_coordinator.h"

#include "autotrainer/system/preempt.h"
#include "base/json.h"

namespace autotrainer {

SearchCoordinator::SearchCoordinator(Peers peers, SharedCounters counters, bool stops_on_signal)
    : peers_(std::move(peers)), counters_(std::move(counters)), stops_on_signal_(stops_on_signal) {}

std::int64_t SearchCoordinator::add(const std::string& name, std::int64_t amount) const {
  return peers_.size > 1 ? counters_.add(name, amount) : 0;
}

void SearchCoordinator::await(const std::string& name, std::int64_t count) {
  constexpr double kPollSeconds = 0.02;
  while (peers_.size > 1 && add(name, 0) < count) {
    is_stopped();  // Passes a signal to this rank on to those that are still in a trial.
    counters_.sleep(kPollSeconds);
  }
}

void SearchCoordinator::in_turn(const std::function<void()>& work) {
  await("served", add("tickets", 1) - 1);
  try {
    work();
  } catch (...) {
    add("served", 1);
    throw;
  }
  add("served", 1);
}

void SearchCoordinator::barrier() {
  arrivals_ += peers_.size;
  add("arrived", 1);
  await("arrived", arrivals_);
}

void SearchCoordinator::stop() {
  stopped_ = true;
  add("stop", 1);
}

bool SearchCoordinator::is_stopped() {
  if (!stopped_ && stops_on_signal_ && preempt::preempted()) {
    stop();
  }
  return stopped_ || add("stop", 0) > 0;
}

/// Returns how the search ended on each rank, as JSON.
std::vector<std::string> SearchCoordinator::gather_endings(
    const std::optional<std::string>& error) {
  barrier();
  return peers_.all_gather(dump({{"error", or_null(error)}, {"stopped", is_stopped()}}));
}

void SearchCoordinator::fail(const std::string& error) {
  stop();
  gather_endings(error);
}

void SearchCoordinator::finish(const Log& log) {
  bool stopped = false;
  for (const auto& message : gather_endings({})) {
    const auto ending = Json::parse(message);
    if (const auto& error = ending.at("error"); !error.is_null()) {
      throw std::runtime_error("Another rank ended the search: " + error.get<std::string>());
    }
    stopped |= ending.at("stopped").get<bool>();
  }
  if (stopped) {
    preempt::stop("in the search", peers_, log);
  }
}

}  // namespace autotrainer
