#pragma once

// Starts a program as a job of several ranks, for `autotrainer run` and the auto-launch of
// `prepare`.

#include <filesystem>
#include <string>

#include "launch/launcher.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the command that runs a user's `script`. That is `python` if the script is Python or not
/// executable, and otherwise the program itself, which may be on the PATH. Throws if there is no
/// such file.
Command command_for(const std::string& script, const Command& arguments, const std::string& python);

/// Runs `command` as `autotrainer run` does, and returns the job's exit status. A single worker
/// replaces this process.
int run(const Command& command, const LaunchOptions& options, const Log& log);

/// Returns the working directory from when this library was loaded, before the program could change
/// it.
const std::filesystem::path& starting_folder();

/// Reruns this program through `run`, in the folder where it started, and exits with that status.
[[noreturn]] void relaunch(int nproc, const Log& log);

}  // namespace autotrainer
#pragma GCC visibility pop
