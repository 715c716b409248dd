// Reads from /proc the CPU time and memory that this process and its descendants use.

#include "system/usage.h"

#include <unistd.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/text.h"

namespace autotrainer {
namespace {

struct Member {
  std::int64_t id = 0;
  /// The CPU time of the process, and of the children that it has waited for.
  std::int64_t ticks = 0;
};

/// Returns the bytes that `key` has in a /proc table, from a line such as "VmRSS:   12 kB".
std::int64_t bytes_in(const std::string& table, const std::string& key) {
  const auto line = table.find("\n" + key + ":");
  if (line == std::string::npos) {
    return 0;
  }
  const auto begin = line + key.size() + 2;
  return 1024 * parse_integer(table.substr(begin, table.find("kB", begin) - begin)).value_or(0);
}

std::string proc_file(std::int64_t id, const char* name) {
  return read_file("/proc/" + std::to_string(id) + "/" + name).value_or("");
}

/// Returns the id of a process's parent, and the process's CPU time. The parent is 0 if the process
/// is gone.
std::pair<std::int64_t, Member> read_member(std::int64_t id) {
  constexpr std::size_t kParent = 1;
  constexpr std::size_t kFirstTime = 11;
  constexpr std::size_t kTimes = 4;
  const auto stat = proc_file(id, "stat");
  const auto fields =
      // The process's name may hold any character, so parsing starts after it.
      split(trim(stat.substr(stat.rfind(')') + 1)), ' ');
  Member member{.id = id};
  if (fields.size() < kFirstTime + kTimes) {
    return {0, member};
  }
  for (std::size_t i = kFirstTime; i < kFirstTime + kTimes; ++i) {
    member.ticks += parse_integer(fields[i]).value_or(0);
  }
  return {parse_integer(fields[kParent]).value_or(0), member};
}

std::vector<Member> family() {
  std::multimap<std::int64_t, Member> children;
  std::error_code no_proc;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", no_proc)) {
    if (const auto id = parse_integer(entry.path().filename().string())) {
      children.insert(read_member(*id));
    }
  }
  std::vector members = {read_member(::getpid()).second};
  for (std::size_t i = 0; i < members.size(); ++i) {
    while (auto child = children.extract(members[i].id)) {
      members.push_back(child.mapped());
    }
  }
  return members;
}

std::int64_t memory_of(std::int64_t id) {
  // Some sandboxes have no smaps_rollup. Counting shared pages in full errs on the safe side.
  const auto shared_out = bytes_in(proc_file(id, "smaps_rollup"), "Pss");
  return shared_out > 0 ? shared_out : bytes_in(proc_file(id, "status"), "VmRSS");
}

}  // namespace

Usage process_tree_usage() {
  Usage usage;
  for (const auto& [id, ticks] : family()) {
    usage.cpu_seconds += static_cast<double>(ticks) / static_cast<double>(::sysconf(_SC_CLK_TCK));
    usage.memory_bytes += memory_of(id);
  }
  return usage;
}

MemoryWatch::MemoryWatch()
    : watcher_([this](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          seen_ = std::max(seen_.load(), resident_memory().bytes);
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
      }) {}

std::int64_t MemoryWatch::peak_bytes() const {
  const auto now = resident_memory();
  return now.peak_bytes > before_.peak_bytes ? now.peak_bytes : std::max(seen_.load(), now.bytes);
}

ResidentMemory resident_memory() {
  const auto status = proc_file(::getpid(), "status");
  return {.bytes = bytes_in(status, "VmRSS"), .peak_bytes = bytes_in(status, "VmHWM")};
}

}  // namespace autotrainer
