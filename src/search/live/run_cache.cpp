// Stores the evidence of a tuned run in the cache, and starts the next run's trials from it.

#include "search/live/run_cache.h"

#include <algorithm>
#include <cmath>

#include "autotrainer/base/build.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/json_file.h"
#include "base/text.h"

namespace autotrainer {
namespace {

constexpr int kCacheFormat = 1;

/// The other trials take only a few calls, and so begin afresh.
bool is_worth_caching(const CandidateTrial& trial) {
  return trial.candidate.part == Part::step || trial.candidate.part == Part::model;
}

}  // namespace

RunCache::RunCache(const std::filesystem::path& folder, const std::string& workload, Log log)
    : path_(folder / fmt::format("run-{}.json", digest(this_build().version + workload))),
      log_(std::move(log)) {
  try {
    if (const auto text = read_file(path_)) {
      parse(*text);
      has_entry_ = true;
    }
  } catch (const std::exception&) {
    evidence_.clear();
    log_.warn(fmt::format("the cached result {} cannot be used; measuring again", path_.string()));
  }
}

void RunCache::parse(const std::string& text) {
  const auto json = parse_stored(text);
  require(json.at("format") == kCacheFormat, "it has another format");
  for (const auto& [key, trial] : json.at("trials").items()) {
    auto& [has_won, log_ratios] = evidence_[key];
    trial.at("won").get_to(has_won);
    trial.at("log_ratios").get_to(log_ratios);
    require(std::ranges::all_of(log_ratios, [](double each) { return std::abs(each) < 50; }),
            "no timing gives such a ratio");
  }
  if (const auto& steps = json.at("steps"); !steps.is_null()) {
    steps_ = steps.get<std::int64_t>();
  }
}

void RunCache::recall(Site& site, const std::string& key) const {
  for (auto& trial : site.trials) {
    const auto found = evidence_.find(key + " " + trial.candidate.label);
    if (found == evidence_.end() || !is_worth_caching(trial)) {
      continue;
    }
    const auto& [has_won, log_ratios] = found->second;
    // Fewer threads win on a busy machine, and lose much on an idle one, so they start afresh.
    trial.won_before = has_won && trial.candidate.prior.risk < 0.5;
    trial.has_had_first_look = !has_won;
    for (const double log_ratio : has_won ? std::vector<double>() : log_ratios) {
      trial.timings.add_round(log_ratio);
    }
    if (!has_won && trial.candidate.setup_seconds > 0 && !trial.candidate.is_demanded &&
        trial.timings.comparison().verdict() == Verdict::not_faster) {
      trial.stage = CandidateTrial::Stage::decided;
      trial.reason = "it was no faster in an earlier run";
    }
  }
}

void RunCache::remember(const Site& site, const std::string& key) {
  for (const auto& trial : site.trials) {
    if (!is_worth_caching(trial) || !trial.gain) {
      continue;
    }
    // A loser keeps few rounds, so that the next run can overturn them if the steps have changed.
    const auto& rounds = trial.timings.comparison().log_ratios();
    const auto kept =
        std::min<std::ptrdiff_t>(std::ssize(rounds), trial.status == Status::not_faster ? 3 : 32);
    evidence_[key + " " + trial.candidate.label] = {
        .has_won = trial.is_on, .log_ratios = {rounds.end() - kept, rounds.end()}};
  }
}

void RunCache::save(std::optional<std::int64_t> steps) {
  constexpr std::size_t kMostTrials = 256;  // `parse_stored` reads no larger object.
  auto trials = Json::object();
  for (const auto& [key, evidence] : evidence_) {
    if (trials.size() < kMostTrials) {
      trials[key] = {{"won", evidence.has_won}, {"log_ratios", evidence.log_ratios}};
    }
  }
  try {
    write_file(path_,
               dump({{"format", kCacheFormat}, {"steps", or_null(steps)}, {"trials", trials}}));
  } catch (const std::filesystem::filesystem_error& error) {
    log_.warn(fmt::format(
        "the result was not cached in {}: {}. Set AUTOTRAINER_CACHE_DIR to a writable folder.",
        path_.parent_path().string(), error.code().message()));
  }
}

}  // namespace autotrainer
