#pragma once

// The operating system's side of the launcher.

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

/// A child in a session of its own. It and its process group are killed with this object.
class Process {
 public:
  /// Returns once the program runs, and throws if it cannot.
  Process(const Command& command, const Worker& worker);
  /// A child that kills the groups of `others` when this process dies, even by SIGKILL.
  explicit Process(const std::vector<pid_t>& others);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  /// As a shell would give it; nothing while it runs.
  std::optional<int> status() const;
  void signal(int number) const;
  void signal_group(int number) const;

 private:
  void start(const Command& command, const Worker& worker);

  pid_t id_ = 0;
  Descriptor lifeline_;
};

/// While it lives, these signals are queued instead of handled, whichever thread they reach.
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

  /// The oldest signal; nothing if none comes in that time.
  std::optional<Entry> next(int milliseconds) const;

 private:
  Pipe pipe_;
  std::map<int, struct sigaction> displaced_;
};

}  // namespace autotrainer
