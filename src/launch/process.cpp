// Starts, signals and reaps child processes, and queues the signals that the launcher receives.

#include "launch/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>

#include "base/errors.h"
#include "system/probes.h"

namespace autotrainer {
namespace {

std::atomic<int> signal_pipe = -1;

void enqueue(int number, siginfo_t* info, void* /*context*/) {
  const int saved = errno;
  const SignalQueue::Entry entry{.number = number, .sender = info->si_pid};
  [[maybe_unused]] const auto written = ::write(signal_pipe, &entry, sizeof entry);
  errno = saved;
}

bool is_ignored(int number) {
  struct sigaction action{};
  return ::sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

[[noreturn]] void cannot_run(const Command& command, int error) {
  const auto* remedy = error == ENOEXEC ? " (a script needs a first line such as #!/bin/sh)" : "";
  throw std::system_error(error, std::generic_category(), "Cannot run " + command.at(0) + remedy);
}

/// The argument and environment arrays for exec. They are built before the fork, since a forked
/// child may not allocate.
class Image {
 public:
  Image(Command command, const Worker& worker)
      : command_(std::move(command)), survives_warning_(worker.survives_warning) {
    require(!command_.empty(), "There is no program to run. Name one.");
    auto variables = worker.variables;
    variables.merge(Variables(Environment::current().variables()));
    for (const auto& [name, value] : variables) {
      assignments_.push_back(std::string(name).append("=").append(value));
    }
    arguments_ = pointers(command_);
    environment_ = pointers(assignments_);
  }

  /// Replaces this process with the program. Returns errno if that fails.
  int execute() const {
    for (int number = 1; number < NSIG; ++number) {
      // Ignored signals stay ignored, as under nohup, except the two that Python ignores for
      // itself.
      if (!is_ignored(number) || number == SIGPIPE || number == SIGXFSZ) {
        std::signal(number, number == SIGUSR1 && survives_warning_ ? SIG_IGN : SIG_DFL);
      }
    }
    sigset_t none;
    ::sigemptyset(&none);
    ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
    ::execve(arguments_.front(), arguments_.data(), environment_.data());
    return errno;
  }

 private:
  static std::vector<char*> pointers(std::vector<std::string>& texts) {
    std::vector<char*> all(texts.size() + 1);
    std::ranges::transform(texts, all.begin(), [](auto& text) { return text.data(); });
    return all;
  }

  Command command_;
  bool survives_warning_;
  std::vector<std::string> assignments_;
  std::vector<char*> arguments_;
  std::vector<char*> environment_;
};

/// Forks a child in a new session. The child starts with every signal blocked, so that it runs none
/// of the parent's handlers.
pid_t fork_session() {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t id = ::fork();
  const int error = errno;
  if (id == 0) {
    // A process group is not enough: one in the background is stopped when it reads the terminal,
    // as pdb does.
    ::setsid();
    return 0;
  }
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (id < 0) {
    throw std::system_error(error, std::generic_category(), "Cannot start a process");
  }
  return id;
}

template <typename Value>
bool read_value(const Descriptor& from, Value& value) {
  return TEMP_FAILURE_RETRY(::read(from.get(), &value, sizeof value)) == sizeof value;
}

void reap(pid_t id) { TEMP_FAILURE_RETRY(::waitpid(id, nullptr, 0)); }

}  // namespace

Pipe::Pipe() {
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC) != 0) {
    throw std::system_error(errno, std::generic_category(), "Cannot make a pipe");
  }
  reading = Descriptor(ends[0]);
  writing = Descriptor(ends[1]);
}

Process::Process(const Command& command, const Worker& worker) {
  with_cpus(worker.cpus, [&] { start(command, worker); });
}

void Process::start(const Command& command, const Worker& worker) {
  const Image image(command, worker);
  const pid_t parent = ::getpid();
  Pipe errors;
  id_ = fork_session();
  if (id_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    const int error = ::getppid() == parent ? image.execute() : ESRCH;
    [[maybe_unused]] const auto written = ::write(errors.writing.get(), &error, sizeof error);
    ::_exit(1);
  }
  errors.writing.close();
  if (int error = 0; read_value(errors.reading, error)) {
    reap(id_);
    cannot_run(command, error);
  }
}

Process::Process(const std::vector<pid_t>& others) {
  Pipe pipe;
  id_ = fork_session();
  if (id_ == 0) {
    pipe.writing.close();
    char never_sent = 0;
    read_value(pipe.reading, never_sent);
    for (const pid_t other : others) {
      ::kill(-other, SIGKILL);
    }
    ::_exit(0);
  }
  lifeline_ = std::move(pipe.writing);
}

Process::~Process() {
  signal(SIGKILL);
  signal_group(SIGKILL);
  reap(id_);
}

std::optional<int> Process::status() const {
  constexpr int kBySignal = 128;
  siginfo_t info{};
  // The child is left a zombie, so that no other process gets its id while we may still signal it.
  if (::waitid(P_PID, id_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) {
    return std::nullopt;
  }
  return info.si_status + (info.si_code == CLD_EXITED ? 0 : kBySignal);
}

void Process::signal(int number) const { ::kill(id_, number); }

void Process::signal_group(int number) const { ::kill(-id_, number); }

SignalQueue::SignalQueue(const std::vector<int>& numbers) {
  signal_pipe = pipe_.writing.get();
  ::fcntl(signal_pipe, F_SETFL, O_NONBLOCK);
  struct sigaction action{};
  action.sa_sigaction = enqueue;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  // Blocking all signals in the handler keeps a later one from being queued first.
  ::sigfillset(&action.sa_mask);
  for (const int number : numbers) {
    if (number != SIGHUP || !is_ignored(number)) {
      ::sigaction(number, &action, &displaced_[number]);
    }
  }
}

SignalQueue::~SignalQueue() {
  for (const auto& [number, action] : displaced_) {
    ::sigaction(number, &action, nullptr);
  }
}

std::optional<SignalQueue::Entry> SignalQueue::next(int milliseconds) const {
  pollfd readable{.fd = pipe_.reading.get(), .events = POLLIN};
  Entry entry{};
  const bool came = TEMP_FAILURE_RETRY(::poll(&readable, 1, milliseconds)) > 0 &&
                    read_value(pipe_.reading, entry);
  return came ? std::optional(entry) : std::nullopt;
}

void exec_command(const Command& command, const Worker& worker) {
  cannot_run(command, Image(command, worker).execute());
}

}  // namespace autotrainer
