// Reads whole files, and writes them atomically by syncing and renaming a temporary file.

#include "base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <random>
#include <regex>
#include <sstream>

#include "base/format.h"
#include "base/text.h"

namespace autotrainer {
namespace fs = std::filesystem;
namespace {

[[noreturn]] void throw_write_error(const fs::path& path, int error) {
  throw fs::filesystem_error("cannot write", path, {error, std::generic_category()});
}

/// Flushes a file or folder to disk. Returns errno, or 0 on success.
int sync_to_disk(const fs::path& path) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) {
    return errno;
  }
  const int error = ::fsync(file) == 0 || errno == EINVAL ? 0 : errno;
  ::close(file);
  return error;
}

std::string temporary_prefix(const fs::path& path) {
  return fmt::format(".autotrainer-{}-", digest(path.filename().string()));
}

// The name is random, since process ids repeat across the nodes that share a file system.
fs::path temporary_beside(const fs::path& path) {
  std::random_device random;
  return path.parent_path() /
         fmt::format("{}{:08x}{:08x}.tmp", temporary_prefix(path), random(), random());
}

}  // namespace

std::optional<std::string> read_file(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) {
    return std::nullopt;
  }
  const std::ifstream file(path, std::ios::binary);
  if (!file) {
    return std::nullopt;
  }
  std::ostringstream content;
  content << file.rdbuf();
  return content.str();
}

void replace_file(const fs::path& path, const std::function<void(const fs::path&)>& write) {
  const auto target = fs::weakly_canonical(fs::absolute(path));
  const auto old = fs::status(target);
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    write(target);  // A device or pipe, such as /dev/null, must not be renamed over.
    return;
  }
  fs::create_directories(target.parent_path());
  const auto temporary = temporary_beside(target);
  try {
    write(temporary);
    if (const int error = sync_to_disk(temporary)) {
      throw_write_error(target, error);
    }
    if (fs::exists(old)) {
      fs::permissions(temporary, old.permissions());
    }
    fs::rename(temporary, target);
  } catch (...) {
    std::error_code ignored;
    fs::remove(temporary, ignored);
    throw;
  }
  sync_to_disk(target.parent_path());  // Best effort: not every file system syncs folders.
}

void remove_leftovers(const fs::path& path) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(path.parent_path(), ignored)) {
    if (entry.path().filename().string().starts_with(temporary_prefix(path))) {
      fs::remove(entry.path(), ignored);
    }
  }
}

void write_file(const fs::path& path, const std::string& content) {
  replace_file(path, [&](const fs::path& temporary) {
    std::ofstream file(temporary, std::ios::binary);
    file << content;
    file.close();
    if (!file) {
      throw_write_error(path, errno);
    }
  });
}

std::filesystem::path write_new_file(const std::filesystem::path& folder, const std::string& name,
                                     const std::string& ending, const std::string& content) {
  constexpr std::size_t kLongestStem = 100;
  const auto stem = std::regex_replace(name.empty() ? "job" : name.substr(0, kLongestStem),
                                       std::regex(R"(^\W|[^\w.-])"), "_");
  auto path = folder / (stem + ending);
  for (int number = 2; std::filesystem::exists(path) && read_file(path) != content; ++number) {
    path = folder / fmt::format("{}-{}{}", stem, number, ending);
  }
  write_file(path, content);
  return path;
}

}  // namespace autotrainer
