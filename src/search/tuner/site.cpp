// Derives a site's settings and orders from the state of its trials.

#include "search/tuner/site.h"

#include <algorithm>
#include <utility>

namespace autotrainer {
namespace {

bool occupies_site(const CandidateTrial& trial) {
  return trial.is_active() && trial.candidate.part != Part::calls;
}

}  // namespace

Site Site::of(std::string name, SiteKind kind, SearchSpace space) {
  Site site{.name = std::move(name), .kind = kind, .space = std::move(space)};
  for (auto& candidate : std::exchange(site.space.candidates, {})) {
    site.trials.push_back({.candidate = std::move(candidate)});
  }
  return site;
}

std::vector<const CandidateTrial*> Site::trials_in_turn() const {
  std::vector<const CandidateTrial*> ordered;
  ordered.reserve(trials.size());
  for (const auto& trial : trials) {
    ordered.push_back(&trial);
  }
  std::ranges::stable_sort(ordered, {}, [](auto* t) { return std::pair(t->turn == 0, t->turn); });
  return ordered;
}

Settings Site::settings(const CandidateTrial* exception, bool is_on) const {
  auto result = space.baseline;
  // A later candidate of a technique, such as another number of threads, overrides an earlier one.
  for (const auto* trial : trials_in_turn()) {
    if (trial == exception ? is_on : trial->is_on) {
      trial->candidate.change(result);
    }
    if (trial == exception ? is_on : trial->is_on || trial->is_active()) {
      result.call_choices.insert(trial->calls.choices().begin(), trial->calls.choices().end());
    }
  }
  return result;
}

const CandidateTrial* Site::active_trial() const {
  const auto found = std::ranges::find_if(trials, occupies_site);
  return found == trials.end() ? nullptr : &*found;
}

CandidateTrial* Site::active_trial() {
  const auto found = std::ranges::find_if(trials, occupies_site);
  return found == trials.end() ? nullptr : &*found;
}

Orders Site::orders() const {
  const auto* active = active_trial();
  const bool is_timing = active != nullptr && active->stage == CandidateTrial::Stage::timing;
  Orders orders{
      .settings = is_timing ? settings(active, active->turns.is_candidates()) : settings(),
      .is_on_trial = is_timing};
  if (active != nullptr && !is_timing) {
    orders.check = settings(active, true);
    orders.check_number = active->turn;
  }
  for (const auto& trial : trials) {
    if (trial.is_active() && trial.candidate.part == Part::calls) {
      orders.timed_kernels.insert(trial.candidate.key);
    }
  }
  return orders;
}

}  // namespace autotrainer
