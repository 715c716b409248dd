// Reads and writes plans, and applies choices that nothing measures. The keys are a file format.

#include "search/live/plan_file.h"

#include <algorithm>

#include "base/errors.h"
#include "base/format.h"
#include "base/json_file.h"

namespace autotrainer {
namespace {

void leave_all_off(Site& site, const std::string& reason) {
  for (auto& trial : site.trials) {
    trial.stage = CandidateTrial::Stage::decided;
    trial.reason = reason;
  }
}

void choose_without_trial(CandidateTrial& trial, const Site& site, const char* why,
                          const Log& log) {
  const auto& candidate = trial.candidate;
  if (!candidate.obstacle.empty()) {
    log.warn(fmt::format("{}: {} is ignored: {}", site.name, candidate.key, candidate.obstacle));
    return;
  }
  trial.is_on = true;
  trial.status = Status::faster;
  trial.reason = why;
  log.info(fmt::format("{}: {} is on ({})", site.name, candidate.label, why));
}

}  // namespace

std::string PlanFile::read(const std::filesystem::path& path) {
  const std::string remedy = "Give the path of a plan, or of a new file for one.";
  auto text = read_json_text(path, remedy);
  const auto refuse = [&](const std::string& why) {
    throw std::invalid_argument(
        fmt::format("{} cannot be used as a plan: {}. {}", path.string(), why, remedy));
  };
  try {
    parse(text);
  } catch (const Json::parse_error&) {
    refuse("it is not JSON in UTF-8");
  } catch (const Json::exception&) {
    refuse("it lacks a part of one");
  } catch (const std::invalid_argument& error) {
    refuse(error.what());
  }
  return text;
}

PlanFile PlanFile::parse(const std::string& text) {
  const auto json = parse_stored(text);
  require(json.at("format").get<int>() <= kFormat, "a newer release of autotrainer wrote it");
  PlanFile plan{.hardware = json.at("hardware")};
  require(json.at("sites").is_object(), "its sites are not an object");
  for (const auto& [key, site] : json.at("sites").items()) {
    auto& entry = plan.sites[key];
    entry.name = site.value("name", key);
    site.at("choices").get_to(entry.choices);
    entry.call_choices = site.value("call_choices", entry.call_choices);
  }
  return plan;
}

std::string PlanFile::to_json() const {
  auto entries = Json::object();
  for (const auto& [key, entry] : sites) {
    entries[key] = {{"name", entry.name}, {"choices", entry.choices}};
    if (!entry.call_choices.empty()) {
      entries[key]["call_choices"] = entry.call_choices;
    }
  }
  return dump({{"format", kFormat}, {"hardware", hardware}, {"sites", entries}}) + "\n";
}

void PlanFile::add(const std::string& key, const Site& site) {
  hardware = site.space.hardware;
  auto& entry = sites[key] = {.name = site.name, .call_choices = site.settings().call_choices};
  for (const auto* trial : site.trials_in_turn()) {
    if (trial->is_on) {
      entry.choices.push_back(trial->candidate.label);
    }
  }
}

void PlanFile::apply_to(Site& site, const std::string& key, const Log& log) const {
  leave_all_off(site, "the plan leaves it out");
  if (site.kind == SiteKind::process && site.space.hardware != hardware) {
    log.warn(fmt::format("the plan was measured on other hardware ({}). Delete it to measure here",
                         hardware));
  }
  if (!sites.contains(key)) {
    log.warn(
        fmt::format("the plan has no entry for {}, which stays as it is. Delete the plan to "
                    "measure again",
                    site.name));
    return;
  }
  const auto& entry = sites.at(key);
  site.space.baseline.call_choices = entry.call_choices;
  for (const auto& label : entry.choices) {
    const auto trial =
        std::ranges::find(site.trials, label, [](auto& each) { return each.candidate.label; });
    if (trial == site.trials.end()) {
      log.warn(
          fmt::format("{}: the plan's {} is ignored: it is not on offer here", site.name, label));
    } else {
      choose_without_trial(*trial, site, "the plan names it", log);
    }
  }
}

void choose_unmeasured(Site& site, const TechniqueFilter& filter, const Log& log) {
  leave_all_off(site, "AUTOTRAINER_ONLY leaves it out");
  std::set<std::string> done;
  for (auto& trial : site.trials) {
    if (filter.allows(trial.candidate.key) && done.insert(trial.candidate.key).second) {
      choose_without_trial(trial, site, "AUTOTRAINER_ONLY names it", log);
    }
  }
}

}  // namespace autotrainer
