// Creates and inspects the private scratch folder, finds programs on the PATH, and tunes malloc.

#include "autotrainer/system/host.h"

#include <malloc.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <map>

#include "base/text.h"

namespace autotrainer {
namespace fs = std::filesystem;
namespace {

/// Creates the folder if needed, and returns whether it is private to this user. In a shared /tmp
/// the name may be another user's folder, or a link planted there.
bool claim_private_folder(const fs::path& path) {
  if (::mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    throw fs::filesystem_error("cannot make the scratch folder; set TMPDIR to a writable one", path,
                               {errno, std::generic_category()});
  }
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == ::geteuid() && ::chmod(path.c_str(), S_IRWXU) == 0;
}

std::string network_file_system(const fs::path& path) {
  static const std::map<std::uint32_t, std::string> by_magic = {
      {0x6969, "NFS"},        {0x0BD00BD0, "Lustre"}, {0x47504653, "GPFS"}, {0x19830326, "BeeGFS"},
      {0x00C36400, "CephFS"}, {0xFF534D42, "CIFS"},   {0xFE534D42, "SMB"},  {0xAAD7AAEA, "PanFS"}};
  struct statfs status{};
  if (::statfs(path.c_str(), &status) != 0) {
    return {};
  }
  const auto found = by_magic.find(static_cast<std::uint32_t>(status.f_type));
  return found == by_magic.end() ? "" : found->second;
}

bool is_program(const fs::path& path) {
  std::error_code error;
  return fs::is_regular_file(path, error) && ::access(path.c_str(), X_OK) == 0;
}

}  // namespace

fs::path node_scratch(const Environment& environment) {
  const fs::path parent = environment.text("TMPDIR", "/tmp");
  const auto job = environment.integer("SLURM_JOB_ID", 0);
  const auto name = job ? "autotrainer-" + std::to_string(*job) : "autotrainer";
  std::error_code reported_by_mkdir;
  fs::create_directories(parent, reported_by_mkdir);
  for (const auto& path : {parent / name, parent / (name + "-u" + std::to_string(::geteuid()))}) {
    if (claim_private_folder(path)) {
      return path;
    }
  }
  throw fs::filesystem_error("the scratch folder is not ours; set TMPDIR to a folder of your own",
                             parent / name, std::make_error_code(std::errc::permission_denied));
}

Scratch probe_scratch(const Environment& environment) {
  try {
    const auto path = node_scratch(environment);
    return {.path = path,
            .network_fs = network_file_system(path),
            .free_bytes = static_cast<std::int64_t>(fs::space(path).available)};
  } catch (const fs::filesystem_error& error) {
    return {.path = error.path1(), .error = error.code().message()};
  }
}

std::string find_program(const std::string& name, const Environment& environment) {
  if (contains(name, "/")) {
    return is_program(name) ? name : "";
  }
  for (const auto& folder : split(environment.text("PATH"), ':')) {
    if (const auto path = fs::path(folder) / name; is_program(path)) {
      return path;
    }
  }
  return {};
}

std::string find_compiler(const Environment& environment) {
  return find_program(environment.text("CXX", "g++"), environment);
}

void return_freed_memory() {
  constexpr int kLargeBlock = 1 << 20;
  ::mallopt(M_MMAP_THRESHOLD, kLargeBlock);
  ::malloc_trim(0);
}

}  // namespace autotrainer
