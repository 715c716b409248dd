// Runs each trial of the loader search in a fresh process, passing its settings and its result
// through JSON files.

#include <utility>

#include "base/files.h"
#include "search/loader_trial.h"
#include "search/profile_json.h"
#include "system/interrupt.h"

namespace autotrainer {
namespace {

constexpr const char* kAssignmentFile = "assignment.json";
constexpr const char* kOutcomeFile = "outcome.json";

void visit_assignment(auto& assignment, auto visit) {
  visit("steps", assignment.steps);
  visit("warmup", assignment.warmup);
  visit("seconds", assignment.seconds);
  visit("memory_limit", assignment.memory_limit);
  visit("device_limit", assignment.device_limit);
}

void visit_outcome(auto& outcome, auto visit) {
  visit("status", outcome.status);
  visit("reason", outcome.reason);
  visit("speedup", outcome.speedup);
  auto& traits = outcome.traits;
  visit("samples", traits.samples);
  visit("batch_size", traits.batch_size);
  visit("threads", traits.threads);
  visit("threads_set_by_user", traits.threads_set_by_user);
  visit("images", traits.images);
  visit("device_bytes", traits.device_bytes);
  visit("batch_bytes", traits.loader.batch_bytes);
  visit("pinnable", traits.loader.pinnable);
  visit("can_persist", traits.loader.can_persist);
  visit("native_obstacle", traits.loader.native_obstacle);
  visit("worker_obstacle", traits.loader.worker_obstacle);
  visit("resize_obstacle", traits.loader.resize_obstacle);
}

void write_assignment(const std::filesystem::path& folder, const Assignment& assignment) {
  Json json = {{"knobs", write_knobs(assignment.knobs)}};
  if (assignment.reference) {
    json["reference"] = write_knobs(*assignment.reference);
  }
  visit_assignment(assignment, writing_to(json));
  write_file(folder / kAssignmentFile, dump(json));
}

Outcome outcome_of(const Command& command, const std::filesystem::path& folder,
                   const Assignment& assignment) {
  const InterruptGuard interrupt;
  const auto ending = run_within(command, assignment.seconds);
  Outcome outcome{.status = Status::failed, .profile = {.knobs = assignment.knobs}};
  if (InterruptGuard::interrupted()) {
    outcome.status = Status::interrupted;
    outcome.reason = TrialError::interrupted().what();
  } else if (const auto text = read_file(folder / kOutcomeFile)) {
    const auto json = Json::parse(*text);
    outcome.profile = read_profile(json.at("profile"));
    visit_outcome(outcome, reading_from(json));
  } else {
    outcome.reason =
        ending ? "its process " + describe_exit(*ending) : out_of_time_after(assignment.seconds);
  }
  return outcome;
}

}  // namespace

Bench in_fresh_processes(Command command, std::filesystem::path folder) {
  command.push_back(folder.string());
  return [command = std::move(command), folder = std::move(folder)](const Assignment& assignment) {
    std::filesystem::remove(folder / kOutcomeFile);
    write_assignment(folder, assignment);
    return outcome_of(command, folder, assignment);
  };
}

void serve(const Bench& bench, const std::filesystem::path& folder) {
  const auto given = Json::parse(read_file(folder / kAssignmentFile).value_or(""));
  Assignment assignment{.knobs = read_knobs(given.at("knobs"))};
  if (given.contains("reference")) {
    assignment.reference = read_knobs(given.at("reference"));
  }
  visit_assignment(assignment, reading_from(given));
  Outcome outcome{.status = Status::failed, .profile = {.knobs = assignment.knobs}};
  try {
    outcome = bench(assignment);
  } catch (const std::exception& error) {
    outcome.reason = error.what();
  }
  Json json = {{"profile", write_profile(outcome.profile)}};
  visit_outcome(outcome, writing_to(json));
  write_file(folder / kOutcomeFile, dump(json));
}

}  // namespace autotrainer
