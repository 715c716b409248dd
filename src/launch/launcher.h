#pragma once

// Declares the functions that start and supervise the worker processes of a job on one node.

#include <optional>
#include <string>
#include <vector>

#include "autotrainer/base/log.h"
#include "plan/launch.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A program and its arguments. No shell reads them.
using Command = std::vector<std::string>;

/// Runs `command` once for each worker, whose position is its rank, and waits for them all.
/// - Signals are forwarded. The third Ctrl-C kills the workers.
/// - The first failure ends the rest, and its status is returned: 128 + the number for a signal.
/// - Workers that have saved and exit with Preempted's status have not failed.
/// - Workers that never meet, at `port` or elsewhere, are named in a warning.
/// - No worker, and nothing in a worker's process group, outlives the caller, however that ends.
int supervise(const Command& command, const std::vector<Worker>& workers, int port, const Log& log);

/// Runs one program and returns its exit status, or no value if its time ran out or an
/// InterruptGuard saw Ctrl-C. Nothing in its process group outlives the call.
std::optional<int> run_within(const Command& command, double seconds);

/// Describes an exit status, as in "failed with exit status 3" or "was ended by signal 9 ...".
std::string describe_exit(int status);

/// Replaces this process with `command`.
[[noreturn]] void exec_command(const Command& command, const Worker& worker);

/// Tells the launcher that this worker is about to exit. Call it before closing connections, since
/// that fails the other ranks, which may then exit first. It lets `supervise` report the rank that
/// caused the failure.
void note_leaving();

}  // namespace autotrainer
#pragma GCC visibility pop
