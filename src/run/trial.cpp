// Trains one trial of a recipe search, words its outcome, and checks its journal.

#include "run/trial.h"

#include "base/errors.h"
#include "base/format.h"

namespace autotrainer {

Recipe recipe_for(const Params& params, const Problem& problem, int epochs, int ranks) {
  auto recipe = recipe_from(params, problem, ranks);
  recipe.epochs = recipe.epochs > 0 ? recipe.epochs : epochs;
  return recipe;
}

Position explaining_divergence(double lr, const std::function<void()>& require_finite_data,
                               const std::function<Position()>& train) {
  try {
    return train();
  } catch (const NotFinite& error) {
    require_finite_data();
    throw NotFinite(diverged(error.what(), lr));
  }
}

double train_trial(RunLearner& learner, const Recipe& recipe, const TrialHooks& hooks) {
  const LoopOptions loop{.recipe = recipe,
                         .steps_per_epoch = learner.batches_per_epoch(),
                         .at_rung = hooks.at_rung,
                         .should_stop = hooks.should_stop};
  const auto train = [&] { return run_epochs(learner, loop, {}, {}, Log(false)); };
  return explaining_divergence(recipe.lr, hooks.require_finite_data, train).scores.back();
}

void announce_trial(const TrialOutcome& outcome, int trials, const Log& log) {
  const auto line = [&](const std::string& result) {
    return fmt::format("trial {}/{}: {}; {}", outcome.number, trials, result, outcome.params);
  };
  if (outcome.error) {
    log.warn(line(fmt::format("failed ({})", *outcome.error)));
  } else {
    log.info(line(outcome.score ? fmt::format("{:.4g}", *outcome.score) : "pruned"));
  }
}

void announce_best(const std::string& metric, double score, const Params& params, const Log& log) {
  log.info(fmt::format("best {} {:.4g}: {}", metric, score, to_text(params)));
}

void check_journal(const FoundJournal& journal, bool resume) {
  require(resume || journal.trials == 0,
          fmt::format("{} has {} trials of the study '{}' already. Pass resume=True to go on with "
                      "them, or give another storage or study_name.",
                      journal.place, journal.trials, journal.study));
  require(journal.format <= kJournalFormat,
          journal.place + " has a newer format than this release. Upgrade autotrainer.");
}

}  // namespace autotrainer
