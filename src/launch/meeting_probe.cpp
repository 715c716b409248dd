// Looks in /proc for the sockets that a process group needs.

#include "launch/meeting_probe.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <set>
#include <sstream>
#include <string>

#include "base/format.h"

namespace autotrainer {
namespace {

bool holds_any_socket(pid_t worker, const std::set<std::string>& sockets) {
  std::error_code error;
  std::filesystem::directory_iterator file(fmt::format("/proc/{}/fd", worker), error);
  for (; !error && file != std::filesystem::directory_iterator(); file.increment(error)) {
    std::error_code closed;
    if (sockets.contains(std::filesystem::read_symlink(file->path(), closed).string())) {
      return true;
    }
  }
  return false;
}

}  // namespace

bool have_ranks_met(const std::vector<pid_t>& workers, int port) {
  // These are the columns of the kernel's table of sockets.
  constexpr std::size_t kLocalAddress = 1;
  constexpr std::size_t kState = 3;
  constexpr std::size_t kInode = 9;
  const auto suffix = fmt::format(":{:04X}", port);
  bool is_readable = false;
  std::map<std::string, std::set<std::string>> sockets_by_state;
  for (const auto* path : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream table(path);
    for (std::string line; std::getline(table, line);) {
      is_readable = true;
      std::istringstream row(line);
      const std::vector<std::string> cells(std::istream_iterator<std::string>(row), {});
      if (cells.size() > kInode && cells[kLocalAddress].ends_with(suffix)) {
        return true;
      }
      if (cells.size() > kInode) {
        sockets_by_state[cells[kState]].insert(fmt::format("socket:[{}]", cells[kInode]));
      }
    }
  }
  const auto& listening = sockets_by_state["0A"];
  const auto& connected = sockets_by_state["01"];
  return !is_readable || std::ranges::all_of(workers, [&](pid_t id) {
    return holds_any_socket(id, listening) && holds_any_socket(id, connected);
  });
}

}  // namespace autotrainer
