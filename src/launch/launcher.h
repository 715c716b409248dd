#pragma once

#include <optional>
#include <string>
#include <vector>

#include "autotrainer/base/log.h"
#include "plan/launch.h"

namespace autotrainer {

/// A program and its arguments. No shell reads them.
using Command = std::vector<std::string>;

/// Runs `command` once for each worker, whose position is its rank, and waits for them all.
/// - Signals are forwarded. The third Ctrl-C kills.
/// - The first failure ends the rest, and its status is returned: 128 + the number for a signal.
/// - No worker, and nothing in a worker's process group, outlives the caller, however that ends.
int supervise(const Command& command, const std::vector<Worker>& workers, const Log& log);

/// Runs one program, and returns its status; nothing if its time ran out or an InterruptGuard saw
/// Ctrl-C. Nothing in its process group outlives the call.
std::optional<int> run_within(const Command& command, double seconds);

/// "failed with exit status 3", "was ended by signal 9 ...".
std::string describe_exit(int status);

/// Replaces this process with `command`.
[[noreturn]] void become(const Command& command, const Worker& worker);

/// For a worker to call before it closes its connections. That fails the other ranks, which may
/// then exit sooner than it does; this lets `supervise` tell the cause from the consequences.
void note_leaving();

}  // namespace autotrainer
