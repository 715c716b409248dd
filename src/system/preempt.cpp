// Catches the signals that warn of preemption, and requeues the SLURM job once the run is saved.

#include "autotrainer/system/preempt.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <map>
#include <optional>

#include "base/errors.h"
#include "base/format.h"
#include "base/text.h"

namespace autotrainer::preempt {
namespace {

std::atomic<bool> caught = false;

void note(int /*signal*/) { caught = true; }

std::map<int, struct sigaction>& displaced() {
  static std::map<int, struct sigaction> handlers;
  return handlers;
}

/// Runs scontrol and returns its output, or no value if it fails. `words` goes through a shell, and
/// holds only our own text and numbers.
std::optional<std::string> scontrol(const std::string& words) {
  // NOLINTNEXTLINE(bugprone-command-processor)
  auto* pipe = ::popen(fmt::format("scontrol {} 2>/dev/null", words).c_str(), "re");
  if (pipe == nullptr) {
    return std::nullopt;
  }
  std::string output;
  for (std::array<char, 512> line{}; std::fgets(line.data(), line.size(), pipe) != nullptr;) {
    output += line.data();
  }
  return ::pclose(pipe) == 0 ? std::optional(output) : std::nullopt;
}

/// Returns the job's id for scontrol. A task of a job array is named in full, as one of the tasks
/// has the id of the whole array.
std::string job_name(const Environment& environment) {
  const auto number = [&](const char* name) { return parse_integer(environment.text(name)); };
  const auto array = number("SLURM_ARRAY_JOB_ID");
  const auto task = number("SLURM_ARRAY_TASK_ID");
  if (array && task) {
    return fmt::format("{}_{}", *array, *task);
  }
  const auto job = number("SLURM_JOB_ID");
  return job ? std::to_string(*job) : "";
}

}  // namespace

std::vector<int> watch(const std::vector<int>& signals) {
  struct sigaction action{};
  action.sa_handler = note;
  action.sa_flags = SA_RESTART;
  std::vector<int> added;
  for (const int number : signals) {
    struct sigaction before{};
    if (::sigaction(number, &action, &before) != 0) {
      restore(added);
      require(false, fmt::format("Signal {} cannot be caught. Leave it out.", number));
    }
    if (before.sa_handler != note) {
      displaced()[number] = before;
      added.push_back(number);
    }
  }
  return added;
}

bool preempted() { return caught; }

void reset() { caught = false; }

void restore(const std::vector<int>& signals) {
  for (const int number : signals) {
    if (const auto entry = displaced().extract(number)) {
      ::sigaction(number, &entry.mapped(), nullptr);
    }
  }
}

void restore() {
  while (!displaced().empty()) {
    restore({displaced().begin()->first});
  }
}

bool requeue(const Environment& environment) {
  const auto job = job_name(environment);
  const auto facts = job.empty() ? "" : scontrol("show job " + job).value_or("");
  return contains(facts, "JobState=RUNNING ") && contains(facts, " Requeue=1 ") &&
         !contains(facts, " BatchFlag=0 ") && scontrol("requeue " + job);
}

void stop(const std::string& where, const Peers& peers, const Log& log) {
  const auto message = "stopped by a signal " + where;
  log.warn(message + ". Run it again to resume");
  if (peers.rank == 0 && requeue()) {
    log.warn("the job is requeued");
  }
  peers.all_gather("");  // All ranks wait here, since the first to exit ends the rest.
  throw Preempted(message);
}

}  // namespace autotrainer::preempt
