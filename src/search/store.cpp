// Reads and writes the on-disk cache of search results.

#include "autotrainer/search/store.h"

#include <algorithm>

#include "autotrainer/base/build.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/text.h"
#include "search/parity_check.h"

namespace autotrainer {
namespace fs = std::filesystem;
namespace {

fs::path entry_path(const SearchSpace& space, const SearchOptions& options) {
  const std::string revision = "2";  // It is raised when entries so far should not be trusted.
  std::vector parts = {this_build().version,
                       revision,
                       options.workload,
                       space.hardware,
                       std::to_string(options.budget.seconds()),
                       join(differences(space.baseline, {}), ",")};
  for (const auto& candidate : space.candidates) {
    parts.push_back(candidate.obstacle.empty() ? candidate.label : "");
  }
  return options.folder / fmt::format("step-{}.json", digest(join(parts, "\n")));
}

/// Throws unless the current candidates lead to the stored winner, so that a damaged entry can
/// never switch on something that is ruled out.
void require_reachable(const Report& report, const SearchSpace& space) {
  auto settings = space.baseline;
  for (const auto& label : report.trials.at(report.winner).changes) {
    const auto found = std::ranges::find(space.candidates, label, &Candidate::label);
    require(found != space.candidates.end() && found->obstacle.empty(), "unknown change " + label);
    found->change(settings);
  }
  settings.call_choices = report.config.call_choices;  // These hold only for kernels that are on.
  require(settings == report.config, "its winner does not follow from its trials");
}

std::optional<Report> load(const fs::path& path, const SearchSpace& space, const Log& log) {
  const auto text = read_file(path);
  if (!text) {
    return std::nullopt;
  }
  try {
    auto report = Report::from_json(*text);
    require_reachable(report, space);
    report.cached = true;
    return report;
  } catch (const std::exception&) {
    log.warn(fmt::format("the cached result {} cannot be used; measuring again", path.string()));
    return std::nullopt;
  }
}

/// Throws if the step is much faster than when a result was measured. The machine was busy then,
/// which cuts a search short and favours fewer threads.
void require_same_pace(Experiment& experiment, const SearchSpace& space, const Report& stored) {
  constexpr double kBlockSeconds = 0.05;
  const double then = stored.trials.front().ms_per_step.value_or(0) / 1000;
  const auto is_much_faster = [&] {
    return 2 * experiment.calibrate(space.baseline, kBlockSeconds).seconds_per_step < then;
  };
  // One block may be fast by luck.
  for (int block = 0; block < 3; ++block) {
    if (!is_much_faster()) {
      return;
    }
  }
  throw std::runtime_error("it was measured on a machine that was much busier");
}

/// Returns a stored report if it still holds. No key covers all the code and data that a step
/// depends on, so the winner must agree with the baseline again.
std::optional<Report> rechecked(Report stored, Subject& subject, const SearchSpace& space,
                                const Log& log, const Clock& clock) {
  Experiment experiment(subject, clock);
  const auto error = experiment.attempt([&] {
    if (stored.config != space.baseline) {
      ParityCheck(experiment, space).check(stored.config, experiment.probe(stored.config));
    }
    if (stored.partial || stored.config.threads < space.baseline.threads) {
      require_same_pace(experiment, space, stored);
    }
  });
  if (!error) {
    return stored;
  }
  if (error->status() == Status::interrupted) {
    return Report{.trials = {stored.trials.front()}, .config = space.baseline, .interrupted = true};
  }
  log.info(fmt::format("the cached result is not used ({}); measuring again", error->what()));
  return std::nullopt;
}

void save(const fs::path& path, const Report& report, const Log& log) {
  if (!report.doubt.empty()) {
    log.info("the result is not cached, as " + report.doubt);
    return;
  }
  try {
    write_file(path, report.to_json());
  } catch (const fs::filesystem_error& error) {
    log.warn(fmt::format(
        "the result was not cached in {}: {}. Set AUTOTRAINER_CACHE_DIR to a writable folder.",
        path.parent_path().string(), error.code().message()));
  }
}

}  // namespace

fs::path cache_folder(const Environment& environment) {
  const fs::path home = environment.text("HOME", environment.text("TMPDIR", "/tmp"));
  const fs::path xdg = environment.text("XDG_CACHE_HOME", home / ".cache");
  const auto folder = environment.text("AUTOTRAINER_CACHE_DIR", xdg / "autotrainer");
  // Shells expand a tilde; job files and os.environ do not.
  return folder.starts_with("~/") ? home / folder.substr(2) : fs::path(folder);
}

Report search_cached(Subject& subject, const SearchSpace& space, const SearchOptions& options,
                     const Log& log, Clock clock) {
  log.info(
      "autotune: trial steps are undone, except for what they print, send, write to files or keep "
      "in a library's globals");
  const auto path = entry_path(space, options);
  auto report = options.cache == Cache::use ? load(path, space, log) : std::nullopt;
  if (report) {
    report = rechecked(std::move(*report), subject, space, log, clock);
  }
  if (!report) {
    report = search_step(subject, space, options.budget, log, std::move(clock));
    if (options.cache != Cache::off && !report->interrupted) {
      save(path, *report, log);
    }
  }
  log.info("autotune results\n" + report->to_text());
  return *report;
}

}  // namespace autotrainer
