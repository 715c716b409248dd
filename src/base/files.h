#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace autotrainer {

/// The file's content; nothing if it is no regular file or cannot be read.
std::optional<std::string> read_file(const std::filesystem::path& path);

/// Has `write` fill a temporary file beside `path`, syncs it and renames it into place. Readers
/// see the old file or the new one, whole; after an error the old one is untouched. Missing
/// folders are made, and a symbolic link keeps pointing at the file.
void replace_file(const std::filesystem::path& path,
                  const std::function<void(const std::filesystem::path&)>& write);

/// Removes the temporary files that killed runs of `replace_file` left for `path`.
void remove_leftovers(const std::filesystem::path& path);

/// Writes `<name><ending>` in `folder`, or a numbered one if that holds something else.
std::filesystem::path write_new_file(const std::filesystem::path& folder, const std::string& name,
                                     const std::string& ending, const std::string& content);

/// `replace_file` for text.
void write_file(const std::filesystem::path& path, const std::string& content);

}  // namespace autotrainer
