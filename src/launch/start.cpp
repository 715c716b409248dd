// Implements `autotrainer run` and the auto-launch of `prepare`: it plans the workers for this
// machine and starts them.

#include "launch/start.h"

#include <cstdio>
#include <fstream>
#include <iostream>

#include "autotrainer/system/host.h"
#include "autotrainer/system/network.h"
#include "base/errors.h"
#include "base/format.h"

namespace autotrainer {
namespace fs = std::filesystem;
namespace {

[[gnu::constructor]] void remember_starting_folder() { starting_folder(); }

}  // namespace

Command command_for(const std::string& script, const Command& arguments,
                    const std::string& python) {
  std::error_code error;
  const bool is_here = fs::is_regular_file(script, error);
  const auto path = is_here && !script.starts_with('/') ? fmt::format("./{}", script) : script;
  const auto program = find_program(path);
  require(is_here || !program.empty(),
          fmt::format("There is no script or program '{}'. Check its path.", script));
  Command command = {program};
  if (program.empty() || script.ends_with(".py")) {
    command = {python, is_here ? (script.starts_with('-') ? path : script) : program};
  }
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

int run(const Command& command, const LaunchOptions& options, const Log& log) {
  const auto environment = Environment::current();
  auto job = detect_job(environment);
  Descriptor reservation;
  if (!is_one_of_several(job) && environment.text("MASTER_PORT").empty() &&
      environment.text("AUTOTRAINER_PORT").empty()) {
    reservation = bind_port(0, /*loopback_only=*/true);
    job.master_port = port_of(reservation);
  }
  const auto plan = plan_launch(detect(), job, options, environment);
  for (const auto& note : plan.notes) {
    log.tell(note);
  }
  if (plan.workers.size() == 1) {
    exec_command(command, plan.workers.front());
  }
  return supervise(command, plan.workers, job.master_port, log);
}

const fs::path& starting_folder() {
  static const fs::path folder = [] {
    std::error_code deleted;
    return fs::current_path(deleted);
  }();
  return folder;
}

void relaunch(int nproc, const Log& log) {
  std::ifstream arguments("/proc/self/cmdline");
  Command command;
  for (std::string word; std::getline(arguments, word, '\0');) {
    command.push_back(word);
  }
  command.at(0) = fs::read_symlink("/proc/self/exe");
  fs::current_path(starting_folder());
  std::cout.flush();
  std::fflush(nullptr);
  // Exit without running destructors: one that saves the model would overwrite the trained one.
  std::_Exit(run(command, {.nproc = nproc, .own_gpu_first = true}, log));
}

}  // namespace autotrainer
