#pragma once

// The lock that keeps two jobs from writing one checkpoint or journal.

#include <sys/types.h>

#include <filesystem>
#include <string>

#include "autotrainer/base/descriptor.h"
#include "autotrainer/base/log.h"
#include "autotrainer/base/peers.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Holds a file for one job, by a lock on a hidden file beside it. The kernel releases the lock
/// when its process dies, and forked processes, such as a loader's workers, do not inherit it.
class RunLock {
 public:
  /// All ranks make it, and rank 0 holds it. Throws on every rank if another job holds `path`, and
  /// warns if its file system has no locks. `study` names one of a journal's studies, and is empty
  /// for the default one. An empty path locks nothing.
  RunLock(const std::filesystem::path& path, const Peers& peers, const Log& log,
          const std::string& study = {});
  RunLock(const RunLock&) = delete;
  RunLock& operator=(const RunLock&) = delete;
  ~RunLock() { release(); }

  void release() noexcept;

 private:
  void take(const std::filesystem::path& path, const Log& log);

  std::filesystem::path file_;
  Descriptor descriptor_;
  pid_t holder_ = 0;
};

}  // namespace autotrainer
#pragma GCC visibility pop
