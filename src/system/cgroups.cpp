// Reads the CPU and memory limits that cgroups, version 1 or 2, put on this process.

#include <algorithm>

#include "base/files.h"
#include "base/text.h"
#include "system/probes.h"

namespace autotrainer {
namespace fs = std::filesystem;
namespace {

struct Mount {
  fs::path group;  ///< The cgroup that appears at the mount point.
  fs::path point;
};

std::vector<std::string> lines_of(const fs::path& path) {
  return split(read_file(path).value_or(""), '\n');
}

/// Finds where the hierarchy with these controllers is mounted. Version 2 has one hierarchy, whose
/// list of controllers is empty.
std::optional<Mount> find_mount(const fs::path& root, const std::string& controllers) {
  for (const auto& line : lines_of(root / "proc/self/mountinfo")) {
    const auto fields = split(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 5 || fields.end() - dash < 4) {
      continue;
    }
    const bool v1 = dash[1] == "cgroup" && contains("," + dash[3] + ",", "," + controllers + ",");
    if (controllers.empty() ? dash[1] == "cgroup2" : v1) {
      return Mount{.group = fields[3], .point = root / fs::path(fields[4]).relative_path()};
    }
  }
  return std::nullopt;
}

/// Parses a limit. Returns no value for "max" and -1, which mean no limit.
std::optional<std::int64_t> positive(const std::string& text) {
  const auto value = parse_integer(text);
  return value && *value > 0 ? value : std::nullopt;
}

template <typename T>
void tighten(std::optional<T>& limit, T value) {
  limit = std::min(limit.value_or(value), value);
}

void read_limits(const fs::path& folder, CgroupLimits& limits) {
  const auto read = [&](const char* name) { return read_file(folder / name).value_or(""); };
  auto cpu = split(trim(read("cpu.max")), ' ');
  if (cpu.size() != 2) {
    cpu = {read("cpu.cfs_quota_us"), read("cpu.cfs_period_us")};
  }
  const auto quota = positive(cpu[0]);
  const auto period = positive(cpu[1]);
  if (quota && period) {
    tighten(limits.cores, static_cast<double>(*quota) / static_cast<double>(*period));
  }
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    if (const auto bytes = positive(read(name))) {
      tighten(limits.memory_bytes, *bytes);
    }
  }
}

void read_path(const Mount& mount, const fs::path& group, CgroupLimits& limits) {
  auto folder = mount.point;
  read_limits(folder, limits);
  for (const auto& part : group.lexically_relative(mount.group)) {
    if (part == "..") {
      return;  // This is a container that sees only its own cgroup, under the host's name for it.
    }
    read_limits(folder /= part, limits);
  }
}

}  // namespace

CgroupLimits probe_cgroups(const fs::path& root) {
  CgroupLimits limits;
  for (const auto& line : lines_of(root / "proc/self/cgroup")) {
    // A line is id:controllers:path, and the path may hold colons.
    const auto fields = split(line, ':');
    if (fields.size() < 3) {
      continue;
    }
    if (const auto mount = find_mount(root, fields[1])) {
      read_path(*mount, join({fields.begin() + 2, fields.end()}, ":"), limits);
    }
  }
  return limits;
}

}  // namespace autotrainer
