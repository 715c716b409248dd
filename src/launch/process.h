#pragma once

// Declares the launcher's wrappers of POSIX child processes, pipes and signals.

#include <sys/types.h>

#include <csignal>
#include <map>
#include <optional>
#include <vector>

#include "autotrainer/base/descriptor.h"
#include "launch/launcher.h"

namespace autotrainer {

struct Pipe {
  Pipe();

  Descriptor reading;
  Descriptor writing;
};

/// A child process in a session of its own. The destructor kills it and its process group.
class Process {
 public:
  /// Starts the program and returns once it runs. Throws if it cannot be started.
  Process(const Command& command, const Worker& worker);
  /// Starts a watchdog that kills the process groups of `others` when this process dies, even by
  /// SIGKILL.
  explicit Process(const std::vector<pid_t>& others);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  /// Returns the exit status as a shell would give it, or no value while the child runs.
  std::optional<int> status() const;
  void signal(int number) const;
  void signal_group(int number) const;

 private:
  void start(const Command& command, const Worker& worker);

  pid_t id_ = 0;
  Descriptor lifeline_;
};

/// Queues the given signals for as long as it lives, whichever thread they reach, in place of their
/// usual handling.
class SignalQueue {
 public:
  struct Entry {
    int number;
    pid_t sender;
  };

  explicit SignalQueue(const std::vector<int>& numbers);
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;
  ~SignalQueue();

  /// Returns the oldest signal, or no value if none comes in that time.
  std::optional<Entry> next(int milliseconds) const;

 private:
  Pipe pipe_;
  std::map<int, struct sigaction> displaced_;
};

}  // namespace autotrainer
