// Supervises a job's worker processes: it forwards signals, ends the others when one fails, and
// reports which failed first.

#include "launch/launcher.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <set>
#include <thread>
#include <utility>

#include "autotrainer/system/preempt.h"
#include "base/format.h"
#include "base/text.h"
#include "launch/meeting_probe.h"
#include "launch/process.h"
#include "system/interrupt.h"

namespace autotrainer {
namespace {

using namespace std::chrono_literals;
using Time = std::chrono::steady_clock::time_point;

constexpr const char* kLauncherVariable = "AUTOTRAINER_LAUNCHER";
constexpr auto kGraceAfterFailure = 3s;
constexpr auto kGraceAfterSignal = 30s;  // The other ranks may be saving a checkpoint.
constexpr auto kPatienceWithLoners = 120s;
constexpr int kInterruptsToKill = 3;
constexpr auto kInterruptsApart = 5s;

Time now() { return std::chrono::steady_clock::now(); }

class Supervisor {
 public:
  Supervisor(const Command& command, const std::vector<Worker>& workers, int port) : port_(port) {
    for (auto worker : workers) {
      worker.variables[kLauncherVariable] = std::to_string(::getpid());
      ids_.push_back(ranks_.emplace_back(command, worker).process.id());
    }
    watchdog_.emplace(ids_);
  }

  int wait(const Log& log) {
    constexpr int kTickMilliseconds = 100;
    while (std::ranges::any_of(ranks_, [](auto& rank) { return !rank.status; })) {
      // Drain the signals first, so that a `note_leaving` sent before an exit is seen before it.
      for (auto signal = signals_.next(kTickMilliseconds); signal; signal = signals_.next(0)) {
        handle(*signal);
      }
      collect_exits();
      watch_meeting(log);
      if (kill_at_ && now() >= *kill_at_) {
        end_the_rest(SIGKILL);
      }
    }
    const int status = verdict(log);
    if (status == 0 && !has_met_ && !have_ranks_met(ids_, port_)) {
      warn_of_loners("never joined", log);
    }
    return status;
  }

 private:
  struct Rank {
    Rank(const Command& command, const Worker& worker) : process(command, worker) {}

    Process process;
    std::optional<int> status;
    bool ended_by_us = false;
  };

  bool has_left(const Rank& rank) const { return std::ranges::count(departures_, &rank) > 0; }

  void note_departure(const Rank& rank) {
    if (!has_left(rank)) {
      departures_.push_back(&rank);
    }
  }

  /// Looks for a process group until there is one, since that of a short job may leave no trace.
  void watch_meeting(const Log& log) {
    if (!has_met_ && now() >= next_look_) {
      has_met_ = have_ranks_met(ids_, port_);
      next_look_ = now() + std::min<Time::duration>((now() - started_at_) / 50, 5s);
    }
    if (!has_met_ && now() > started_at_ + kPatienceWithLoners && !std::exchange(warned_, true)) {
      warn_of_loners("have not yet joined", log);
    }
  }

  void warn_of_loners(const char* how, const Log& log) const {
    log.warn(fmt::format(
        "the {} ranks {} a process group, so each runs the whole program by itself, and no data is "
        "split or gradient averaged. Call autotrainer.prepare in it, or use --nproc 1",
        ranks_.size(), how));
  }

  void handle(const SignalQueue::Entry& signal) {
    if (signal.number == SIGRTMIN || signal.number == SIGCHLD) {
      has_met_ |= signal.number == SIGRTMIN;  // Only a rank that leaves a group sends it.
      for (const auto& rank : ranks_) {
        if (rank.process.id() == signal.sender &&
            (signal.number != SIGCHLD || rank.process.status())) {
          note_departure(rank);
        }
      }
    } else if (signal.number == SIGTSTP) {
      forward(SIGSTOP);
      ::raise(SIGSTOP);
      forward(SIGCONT);
    } else {
      const bool insists = signal.number == SIGINT && now() - signalled_at_ < kInterruptsApart;
      interrupts_ = insists ? interrupts_ + 1 : 1;
      signalled_at_ = now();
      forwarded_.insert(signal.number);
      interrupts_ < kInterruptsToKill ? forward(signal.number) : end_the_rest(SIGKILL);
    }
  }

  /// Forwards a signal to the workers. A terminal's signals reach their children too, as they would
  /// without a launcher. Signals that ask for a checkpoint do not, since the loader's workers would
  /// die before it is saved.
  void forward(int number) const {
    const bool asks_to_save = number == SIGTERM || number == SIGUSR1 || number == SIGUSR2;
    for (const auto& rank : ranks_) {
      asks_to_save ? rank.process.signal(number) : rank.process.signal_group(number);
    }
  }

  void collect_exits() {
    bool failed = false;
    for (auto& rank : ranks_) {
      rank.status = rank.process.status();
      failed |= rank.status.value_or(0) != 0;
      // A rank that has saved shows that the job got a signal, even if the launcher did not.
      if (rank.status == Preempted::kExitStatus && !kill_at_) {
        signalled_at_ = now();
      }
      if (rank.status) {
        note_departure(rank);
      }
    }
    if (failed && !kill_at_) {
      kill_at_ = std::max(now() + kGraceAfterFailure, signalled_at_ + kGraceAfterSignal);
      if (now() > signalled_at_ + kGraceAfterSignal) {
        end_the_rest(SIGTERM);
      }
    }
  }

  /// Signals the ranks that still run. A rank that is already exiting gets only SIGKILL, since its
  /// own status may be the one to report.
  void end_the_rest(int number) {
    for (auto& rank : ranks_) {
      if (!rank.process.status() && (number == SIGKILL || !has_left(rank))) {
        rank.ended_by_us = true;
        rank.process.signal_group(number);
      }
    }
  }

  void report_end(const Rank& first, int status, const Log& log) const {
    constexpr int kBySignal = 128;
    if (forwarded_.contains(status - kBySignal)) {
      log.error(fmt::format("the job was stopped by signal {} ({}).", status - kBySignal,
                            ::strsignal(status - kBySignal)));
      return;
    }
    const auto rank = std::ranges::find(ranks_, &first, [](auto& each) { return &each; });
    log.error(fmt::format("rank {} of {} {}. It was the first to fail; the job has ended.",
                          rank - ranks_.begin(), ranks_.size(), describe_exit(status)));
  }

  int verdict(const Log& log) const {
    for (const auto* first : departures_) {
      const int status = first->status.value_or(0);
      if (status != 0 && status != Preempted::kExitStatus && !first->ended_by_us) {
        report_end(*first, status, log);
        return status;
      }
    }
    const bool has_killed = std::ranges::any_of(ranks_, &Rank::ended_by_us);
    if (std::ranges::count(ranks_, Preempted::kExitStatus, &Rank::status) > 0) {
      has_killed
          ? log.warn("the job was preempted, and some ranks were killed before they stopped")
          : log.info("the job was preempted, and has stopped cleanly. Run it again to resume");
      return Preempted::kExitStatus;
    }
    constexpr int kInterrupted = 130;
    return has_killed ? kInterrupted : 0;
  }

  SignalQueue signals_{
      {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCHLD, SIGRTMIN}};
  std::deque<Rank> ranks_;
  std::optional<Process> watchdog_;
  std::vector<const Rank*> departures_;
  Time signalled_at_ = now() - kGraceAfterSignal;
  int interrupts_ = 0;
  std::optional<Time> kill_at_;
  std::set<int> forwarded_;

  int port_;
  std::vector<pid_t> ids_;
  Time started_at_ = now();
  Time next_look_ = now();
  bool has_met_ = false;
  bool warned_ = false;
};

}  // namespace

std::string describe_exit(int status) {
  constexpr int kBySignal = 128;
  const int number = status - kBySignal;
  if (number < 1 || number >= SIGRTMIN) {
    return fmt::format("failed with exit status {}", status);
  }
  return fmt::format("was ended by signal {} ({}){}", number, ::strsignal(number),
                     number == SIGKILL ? ", as the kernel does when memory runs out" : "");
}

std::optional<int> run_within(const Command& command, double seconds) {
  const Process process(command, {});
  const Process watchdog(std::vector{process.id()});
  const auto deadline = now() + std::chrono::duration<double>(seconds);
  while (!process.status() && now() < deadline && !InterruptGuard::interrupted()) {
    std::this_thread::sleep_for(20ms);
  }
  return process.status();
}

int supervise(const Command& command, const std::vector<Worker>& workers, int port,
              const Log& log) {
  return Supervisor(command, workers, port).wait(log);
}

void note_leaving() {
  const pid_t parent = ::getppid();
  if (Environment::current().text(kLauncherVariable) == std::to_string(parent)) {
    ::kill(parent, SIGRTMIN);
  }
}

}  // namespace autotrainer
