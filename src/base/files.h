#pragma once

// Declares functions that read whole files and write them atomically.

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the file's content, or no value if it is not a regular file or cannot be read.
std::optional<std::string> read_file(const std::filesystem::path& path);

/// Returns the absolute path with every symbolic link followed, also one whose target is yet to be
/// written.
std::filesystem::path resolved(const std::filesystem::path& path);

/// Throws std::invalid_argument unless a file can be written at `path`.
void require_writable(const std::filesystem::path& path);

/// Replaces a file atomically: `write` fills a temporary file beside `path`, which is then synced
/// and renamed into place. Readers see the old file or the new one, whole; after an error the old
/// one is untouched. Missing folders are made, and a symbolic link keeps pointing at the file.
/// A filesystem_error names `path`, and not the temporary file.
void replace_file(const std::filesystem::path& path,
                  const std::function<void(const std::filesystem::path&)>& write);

/// Removes the temporary files that killed runs of `replace_file` left for `path`.
void remove_leftovers(const std::filesystem::path& path);

/// Writes `<name><ending>` in `folder` and returns its path. If that file has other content, a
/// number is added to the name.
std::filesystem::path write_new_file(const std::filesystem::path& folder, const std::string& name,
                                     const std::string& ending, const std::string& content);

/// Writes `content` to `path` atomically, as `replace_file` does.
void write_file(const std::filesystem::path& path, const std::string& content);
/// Writes what `write` puts into the stream, and checks the stream afterwards.
void write_stream(const std::filesystem::path& path,
                  const std::function<void(std::ostream&)>& write);

}  // namespace autotrainer
#pragma GCC visibility pop
