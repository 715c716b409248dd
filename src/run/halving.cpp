// The recipe search of C++ programs: plans rounds of trials, prunes them, and keeps the journal.

#include "autotrainer/run/halving.h"

#include <algorithm>

#include "autotrainer/system/preempt.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/json_file.h"
#include "base/text.h"
#include "recipe/params_json.h"
#include "run/trial.h"

namespace autotrainer {
namespace {

Json write_trial(const RecipeTrial& trial) {
  return {{"params", write_params(trial.params)},
          {"scores", trial.scores},
          {"complete", trial.complete},
          {"error", trial.error}};
}

RecipeTrial read_recipe_trial(const Json& json) {
  require(json.at("complete") == false || !json.at("scores").empty(), "A trial has no score.");
  return {.params = read_params(json.at("params")),
          .scores = json.at("scores").get<std::vector<double>>(),
          .complete = json.at("complete").get<bool>(),
          .error = json.at("error").get<std::string>()};
}

/// Parses a journal. Of a damaged one it keeps the trials before the damage. Those after it are run
/// again, as each trial's point follows from the ones before.
Json parse_journal(const std::string& text, const std::string& path, const Log& log) {
  constexpr std::string_view kTrialEnd = "\n    }";
  try {
    return parse_stored(text);
  } catch (const Json::parse_error& error) {
    const auto end = text.rfind(kTrialEnd, error.byte - std::min(error.byte, kTrialEnd.size() + 1));
    if (end == std::string::npos) {
      throw;
    }
    auto journal = parse_stored(text.substr(0, end + kTrialEnd.size()) + "]}");
    log.warn(fmt::format("{} is damaged after {}, so the search goes on from there", path,
                         count_of(std::ssize(journal.at("trials")), "trial")));
    return journal;
  }
}

class Halving {
 public:
  Halving(const RunTrial& run, const HalvingOptions& options, const Peers& peers, const Log& log)
      : run_(run), options_(options), peers_(peers), log_(log) {}

  Study search() && {
    read_journal();
    while (std::ssize(study_.trials) < options_.trials && run_round()) {
    }
    if (!has_best()) {
      if (first_error_) {
        std::rethrow_exception(first_error_);
      }
      throw std::runtime_error("Every trial failed. The first: " + study_.trials.at(0).error);
    }
    return std::move(study_);
  }

 private:
  bool has_best() const { return !study_.trials.empty() && study_.trials[study_.best].complete; }

  void add(RecipeTrial trial) {
    const bool leads =
        trial.complete &&
        (!has_best() || is_better(trial.scores.back(), study_.best_score(), options_.direction));
    study_.best = leads ? study_.trials.size() : study_.best;
    study_.trials.push_back(std::move(trial));
  }

  /// Returns the journal's text as rank 0 sees it, which is empty if there is no journal yet.
  std::string journal_text() const {
    std::string text;
    least_of(peers_, [&] {
      if (peers_.rank == 0 && std::filesystem::exists(options_.journal)) {
        text = read_json_text(options_.journal, "Give another path for the journal.");
      }
      return 0;
    });
    return trim(peers_.all_gather(text).front());
  }

  void read_journal() {
    const auto path = options_.journal.string();
    const auto text = journal_text();
    if (text.empty()) {
      return;
    }
    int format = 0;
    Identity identity;
    try {
      const auto journal = parse_journal(text, path, log_);
      if (journal.at("format").get_to(format) <= kJournalFormat) {
        journal.at("identity").get_to(identity);
        for (const auto& entry : journal.at("trials")) {
          add(read_recipe_trial(entry));
        }
      }
    } catch (const std::exception&) {
      throw std::runtime_error(path + " is damaged, or is no journal of a C++ search. Remove it.");
    }
    check_journal({.place = path, .format = format}, /*resume=*/true);
    require_same(identity, options_.identity, path);
    if (!has_best()) {  // The cause of their failures may have been put right.
      study_ = {};
    }
  }

  void write_journal() const {
    Json journal = {{"format", kJournalFormat}, {"identity", options_.identity}};
    for (const auto& trial : study_.trials) {
      journal["trials"].push_back(write_trial(trial));
    }
    least_of(peers_, [&] {
      if (peers_.rank == 0 && !options_.journal.empty() && !study_.trials.empty()) {
        write_file(options_.journal, dump(journal));
      }
      return 0;
    });
  }

  /// Returns the parameters of a trial, or no value once a small space has no new point left.
  std::optional<Params> point(std::int64_t number, const std::vector<Params>& taken) const {
    constexpr std::int64_t kTries = 1000;
    const auto& problem = options_.problem;
    if (!options_.space && number < 2) {
      return number == 0 ? plain_params(problem) : Params();
    }
    const auto space = options_.space.value_or(
        widened(default_space(problem), has_best() ? study_.best_params() : Params()));
    for (auto place = number; place < number + kTries; ++place) {
      if (auto params = quasi_random(space, place, options_.seed);
          std::ranges::count(taken, params) == 0) {
        return params;
      }
    }
    return std::nullopt;
  }

  std::vector<Params> plan_round() const {
    std::vector<Params> taken(study_.trials.size());
    std::ranges::transform(study_.trials, taken.begin(), &RecipeTrial::params);
    const auto first = std::ssize(taken);
    while (std::ssize(taken) < std::min<std::int64_t>(options_.trials, first + peers_.size)) {
      const auto params = point(std::ssize(taken), taken);
      if (!params) {
        break;
      }
      taken.push_back(*params);
    }
    return {taken.begin() + first, taken.end()};
  }

  bool goes_on(std::size_t rung, double score) const {
    std::vector<double> rivals;
    for (const auto& trial : study_.trials) {
      if (trial.scores.size() > rung) {
        rivals.push_back(trial.scores[rung]);
      }
    }
    return is_in_best_third(score, rivals, options_.direction);
  }

  /// Runs a trial and returns its record, or {"stopped": true} after a signal. Empty `params` stand
  /// for the standard recipe, whose rate only this rank need find.
  Json run_trial(const Params& params) {
    RecipeTrial trial{.params = params};
    try {
      if (params.empty()) {
        trial.params = standard_params(options_.problem, options_.found_lr());
      }
      run_(trial.params, [&](int rung, double score) {
        trial.scores.push_back(score);
        trial.complete = rung == kRungs;
        return goes_on(trial.scores.size() - 1, score);
      });
    } catch (const Preempted&) {
      return {{"stopped", true}};
    } catch (const std::exception& error) {
      first_error_ = first_error_ ? first_error_ : std::current_exception();
      trial.error = first_line(error.what());
    }
    return write_trial(trial);
  }

  bool run_round() {
    const auto points = plan_round();
    const auto own = peers_.rank < std::ssize(points) ? run_trial(points[peers_.rank]) : Json();
    bool stop = false;
    for (const auto& message : peers_.all_gather(dump(own))) {
      const auto result = Json::parse(message);
      stop |= result.contains("stopped");
      if (!stop && !result.is_null()) {  // A gap would give the next run other points.
        add(read_recipe_trial(result));
        announce(study_.trials.back());
      }
    }
    write_journal();
    if (stop) {
      preempt::stop("in the search", peers_, log_);
    }
    return !points.empty();
  }

  void announce(const RecipeTrial& trial) const {
    announce_trial({.number = std::ssize(study_.trials),
                    .score = trial.complete ? std::optional(trial.scores.back()) : std::nullopt,
                    .error = trial.error.empty() ? std::nullopt : std::optional(trial.error),
                    .params = to_text(trial.params)},
                   options_.trials, log_);
  }

  const RunTrial& run_;
  const HalvingOptions& options_;
  const Peers& peers_;
  const Log& log_;
  Study study_;
  std::exception_ptr first_error_;
};

}  // namespace

bool is_in_best_third(double score, const std::vector<double>& rivals, Direction direction) {
  const auto beats_it = [&](double rival) { return is_better(rival, score, direction); };
  return 3 * std::ranges::count_if(rivals, beats_it) <= std::ssize(rivals);
}

void check_search(int trials, int epochs_per_trial) {
  require(trials >= 1, fmt::format("trials is {}. Give 1 or more.", trials));
  require(epochs_per_trial >= 1,
          fmt::format("epochs_per_trial is {}. Give 1 or more.", epochs_per_trial));
}

Study search_by_halving(const RunTrial& run, const HalvingOptions& options, const Peers& peers,
                        const Log& log) {
  if (options.space) {
    validate(*options.space, options.problem);
  }
  return Halving(run, options, peers, log).search();
}

}  // namespace autotrainer
