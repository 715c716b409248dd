// Finds what slows a tuned run down, and only its author can change.

#include "search/live/advice.h"

#include <algorithm>

#include "base/format.h"

namespace autotrainer {
namespace {

constexpr double kNotableShare = 0.2;

bool has_technique_on(const Site& site) {
  return std::ranges::any_of(site.trials, &CandidateTrial::is_on);
}

std::string advice_on_loader(const Site& site) {
  const auto wait = fmt::format("{:.0f}% of a step waits for {}", 100 * site.share, site.name);
  if (site.space.baseline.loader.workers > 0 && !has_technique_on(site)) {
    return wait + ". Give it more workers if there are idle cores, or cheaper transforms";
  }
  return wait + (has_technique_on(site)
                     ? ". Smaller files or cheaper transforms would shorten that"
                     : ". Prepare the samples once and keep them in a TensorDataset, or give the "
                       "data set a __getitems__ that makes a whole batch");
}

std::string advice_on_optimizer(const Site& site) {
  return fmt::format("{:.0f}% of a step is {}'s update. {}", 100 * site.share, site.name,
                     has_technique_on(site)
                         ? "Larger batches need fewer updates, and large embedding tables can have "
                           "sparse gradients"
                         : "Larger batches need fewer updates, and a plain SGD, Adam or AdamW can "
                           "be fused");
}

std::string advice_on_the_rest(const Iteration& typical) {
  const double share = typical.in(Phase::other) / typical.seconds();
  // Where no model could be watched, its passes are part of that rest.
  if (typical.in(Phase::backward) == 0 || share < 1.5 * kNotableShare) {
    return {};
  }
  return fmt::format(
      "{:.0f}% of a step is outside the models, optimizers and loaders: in the loss, clipping, "
      "logging or the script's own batching. torch.profiler can show which",
      100 * share);
}

}  // namespace

std::vector<std::string> advice_for(const Iteration& typical, const Tuner& tuner) {
  std::vector<std::string> advice;
  if (typical.seconds() <= 0) {
    return advice;
  }
  // Only these have a measured share. A test set's loader may come after the last step.
  for (const auto& [id, use] : typical.uses) {
    const auto& site = tuner.sites().at(id);
    if (site.share >= kNotableShare && site.kind == SiteKind::loader) {
      advice.push_back(advice_on_loader(site));
    } else if (site.share >= kNotableShare && site.kind == SiteKind::optimizer) {
      advice.push_back(advice_on_optimizer(site));
    }
  }
  if (auto rest = advice_on_the_rest(typical); !rest.empty()) {
    advice.push_back(std::move(rest));
  }
  return advice;
}

}  // namespace autotrainer
