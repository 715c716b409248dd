// Implements RunLock with POSIX record locks. Unlike flock's, they stay behind at a fork.

#include "run/run_lock.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include <array>
#include <cerrno>
#include <map>
#include <mutex>

#include "autotrainer/base/environment.h"
#include "base/files.h"
#include "base/format.h"
#include "base/text.h"

namespace autotrainer {
namespace {

namespace fs = std::filesystem;

/// The lock files that are held, with their process. A record lock does not exclude the threads of
/// its own process, and would be released if one of them closed the file.
struct HeldLocks {
  std::mutex mutex;
  std::map<fs::path, pid_t> holders;
};

HeldLocks& held_locks() {
  static HeldLocks locks;
  return locks;
}

/// Returns the words that name this SLURM job in a lock file, but for its count of restarts.
std::string slurm_job_label() {
  const auto job = Environment::current().text("SLURM_JOB_ID");
  return job.empty() ? "" : fmt::format(", SLURM job {}, restart ", job);
}

std::string slurm_restarts() { return Environment::current().text("SLURM_RESTART_COUNT", "0"); }

std::string describe_this_holder() {
  utsname system{};
  ::uname(&system);
  const auto job = slurm_job_label();
  return fmt::format("process {} on {}{}", ::getpid(), system.nodename,
                     job.empty() ? "" : job + slurm_restarts());
}

std::string read_holder(const Descriptor& file) {
  std::array<char, 256> text{};
  return ::pread(file.get(), text.data(), text.size() - 1, 0) > 0 ? text.data() : "just starting";
}

/// Returns whether the holder is this SLURM job before it was requeued. That run has ended, but if
/// its node failed, a file server may keep its lock until the node is back.
bool is_before_requeue(const std::string& holder) {
  const auto job = slurm_job_label();
  const auto place = job.empty() ? std::string::npos : holder.find(job);
  return place != std::string::npos &&
         parse_integer(holder.substr(place + job.size())) < parse_integer(slurm_restarts());
}

/// Returns whether the open file still has this name. Its last holder may have just removed it.
bool is_still_named(const Descriptor& file, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(file.get(), &opened) == 0 && ::stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

[[noreturn]] void refuse_held(const fs::path& path, const std::string& holder) {
  throw std::runtime_error(fmt::format(
      "{} is in use by another job ({}). Wait for that to end, or give this job another path.",
      path.string(), holder));
}

/// Opens and locks `file`, which guards `path`. Throws std::system_error if it cannot be locked.
Descriptor open_locked(const fs::path& file, const fs::path& path) {
  constexpr int kTries = 10;
  fs::create_directories(file.parent_path());
  for (int i = 0; i < kTries; ++i) {
    Descriptor opened(::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
    if (opened.get() < 0) {
      throw std::system_error(errno, std::generic_category());
    }
    struct flock whole{};
    whole.l_type = F_WRLCK;
    if (::fcntl(opened.get(), F_SETLK, &whole) == 0) {
      if (is_still_named(opened, file)) {
        return opened;
      }
    } else if (const int error = errno; error != EAGAIN && error != EACCES) {
      fs::remove(file);
      throw std::system_error(error, std::generic_category());
    } else if (const auto holder = read_holder(opened); is_before_requeue(holder)) {
      fs::remove(file);
    } else {
      refuse_held(path, holder);
    }
  }
  throw std::system_error(ESTALE, std::generic_category());
}

}  // namespace

RunLock::RunLock(const fs::path& path, const Peers& peers, const Log& log,
                 const std::string& study) {
  if (path.empty()) {
    return;
  }
  least_of(peers, [&] {
    if (peers.rank == 0) {
      require_writable(path);
      const auto target = resolved(path);
      file_ = target.parent_path() /
              fmt::format(".autotrainer-{}.lock", digest(target.filename().string() + "/" + study));
      take(path, log);
    }
    return 0;
  });
}

void RunLock::take(const fs::path& path, const Log& log) {
  auto& [mutex, holders] = held_locks();
  std::unique_lock guard(mutex);
  if (const auto found = holders.find(file_); found != holders.end() && found->second == getpid()) {
    refuse_held(path, "another call in this process");
  }
  try {
    descriptor_ = open_locked(file_, path);
  } catch (const std::system_error& error) {
    guard.unlock();  // Python's log lets other threads run, which may be waiting for the mutex.
    log.warn(fmt::format("{} cannot be locked ({}), so make sure that no other job uses it",
                         path.string(), error.code().message()));
    return;
  }
  holders[file_] = holder_ = ::getpid();
  // The text only informs other jobs, so a full disk is left for the run's own files to report.
  const auto holder = describe_this_holder();
  std::ignore = ::pwrite(descriptor_.get(), holder.c_str(), holder.size() + 1, 0);
  ::fsync(descriptor_.get());
}

void RunLock::release() noexcept {
  if (std::exchange(holder_, 0) != ::getpid()) {  // A forked process holds nothing.
    return;
  }
  auto& [mutex, holders] = held_locks();
  const std::scoped_lock guard(mutex);
  if (is_still_named(descriptor_, file_)) {
    ::unlink(file_.c_str());
  }
  descriptor_.close();
  holders.erase(file_);
}

}  // namespace autotrainer
