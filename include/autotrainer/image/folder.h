#pragma once

// Lists the images of a data set that has one folder for each class.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer::image {

struct Folder {
  std::vector<std::string> classes = {};
  std::vector<std::filesystem::path> files = {};
  std::vector<std::int64_t> labels = {};  ///< Each file's position in `classes`.
};

/// Returns the images under `root/<class>/`, with the order and labels of torchvision's
/// ImageFolder.
Folder scan(const std::filesystem::path& root);

}  // namespace autotrainer::image
#pragma GCC visibility pop
