// Runs each trial of the loader search in a fresh process, passing its settings and its result
// through JSON files.

#include <utility>

#include "base/files.h"
#include "search/loader_trial.h"
#include "search/profile_json.h"
#include "system/interrupt.h"

namespace autotrainer {
namespace {

constexpr const char* kAssignmentFile = "request.json";
constexpr const char* kOutcomeFile = "outcome.json";

void visit_assignment(auto& request, auto visit) {
  visit("steps", request.steps);
  visit("warmup", request.warmup);
  visit("seconds", request.seconds);
  visit("memory_limit", request.memory_limit);
  visit("device_limit", request.device_limit);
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
  visit("is_native_whole", traits.loader.is_native_whole);
  visit("is_mostly_own_code", traits.loader.is_mostly_own_code);
  visit("native_parts", traits.loader.native_parts);
  visit("worker_obstacle", traits.loader.worker_obstacle);
  visit("resize_obstacle", traits.loader.resize_obstacle);
}

void write_assignment(const std::filesystem::path& folder, const TrialRequest& request) {
  Json json = {{"knobs", write_knobs(request.knobs)}};
  if (request.reference) {
    json["reference"] = write_knobs(*request.reference);
  }
  visit_assignment(request, writing_to(json));
  write_file(folder / kAssignmentFile, dump(json));
}

Outcome outcome_of(const Command& command, const std::filesystem::path& folder,
                   const TrialRequest& request) {
  const InterruptGuard interrupt;
  const auto ending = run_within(command, request.seconds);
  Outcome outcome{.status = Status::failed, .profile = {.knobs = request.knobs}};
  if (InterruptGuard::interrupted()) {
    outcome.status = Status::interrupted;
    outcome.reason = TrialError::interrupted().what();
  } else if (const auto text = read_file(folder / kOutcomeFile)) {
    const auto json = Json::parse(*text);
    outcome.profile = read_profile(json.at("profile"));
    visit_outcome(outcome, reading_from(json));
  } else {
    outcome.reason =
        ending ? "its process " + describe_exit(*ending) : out_of_time_after(request.seconds);
  }
  return outcome;
}

}  // namespace

TrialRunner in_fresh_processes(Command command, std::filesystem::path folder) {
  command.push_back(folder.string());
  return [command = std::move(command), folder = std::move(folder)](const TrialRequest& request) {
    std::filesystem::remove(folder / kOutcomeFile);
    write_assignment(folder, request);
    return outcome_of(command, folder, request);
  };
}

void serve(const TrialRunner& runner, const std::filesystem::path& folder) {
  const auto given = Json::parse(read_file(folder / kAssignmentFile).value_or(""));
  TrialRequest request{.knobs = read_knobs(given.at("knobs"))};
  if (given.contains("reference")) {
    request.reference = read_knobs(given.at("reference"));
  }
  visit_assignment(request, reading_from(given));
  Outcome outcome{.status = Status::failed, .profile = {.knobs = request.knobs}};
  try {
    outcome = runner(request);
  } catch (const std::exception& error) {
    outcome.reason = error.what();
  }
  Json json = {{"profile", write_profile(outcome.profile)}};
  visit_outcome(outcome, writing_to(json));
  write_file(folder / kOutcomeFile, dump(json));
}

}  // namespace autotrainer
