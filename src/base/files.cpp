// Reads whole files, and writes them atomically by syncing and renaming a temporary file.

#include "base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <random>
#include <regex>
#include <sstream>

#include "base/errors.h"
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

fs::path follow_links(const fs::path& path, int& links_left) {
  fs::path followed;
  for (const auto& part : path) {
    if (part == "..") {
      followed = followed.parent_path();
    } else if (part != "." && !part.empty()) {
      followed /= part;
    }
    if (std::error_code absent; fs::is_symlink(followed, absent) && --links_left > 0) {
      followed = follow_links(followed.parent_path() / fs::read_symlink(followed), links_left);
    }
  }
  return followed;
}

void write_and_rename(const fs::path& target, const std::function<void(const fs::path&)>& write) {
  const auto old = fs::status(target);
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

fs::path resolved(const fs::path& path) {
  int links_left = 64;  // A loop of links ends here, and fails when the file is opened.
  return follow_links(fs::absolute(path), links_left);
}

void require_writable(const fs::path& path) {
  std::error_code ignored;
  const auto status = fs::status(path, ignored);
  auto folder = resolved(path).parent_path();
  while (folder.has_relative_path() && !fs::exists(folder, ignored)) {  // It is made when needed.
    folder = folder.parent_path();
  }
  const bool has_folder = fs::is_directory(folder, ignored) && ::access(folder.c_str(), W_OK) == 0;
  require(path.has_filename() && fs::status_known(status) && !fs::is_directory(status) &&
              (has_folder || fs::is_other(status)),
          fmt::format("No file can be written at {}. Give a file's path in a writable folder.",
                      path.string()));
}

void replace_file(const fs::path& path, const std::function<void(const fs::path&)>& write) {
  try {
    if (const auto status = fs::status(path); fs::exists(status) && !fs::is_regular_file(status)) {
      write(path);  // A device or pipe, such as /dev/null, must not be renamed over.
    } else {
      write_and_rename(resolved(path), write);
    }
  } catch (const fs::filesystem_error& error) {
    throw_write_error(path, error.code().value());
  }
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
  write_stream(path, [&](std::ostream& file) { file << content; });
}

void write_stream(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  replace_file(path, [&](const fs::path& temporary) {
    std::ofstream file(temporary, std::ios::binary);
    write(file);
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
