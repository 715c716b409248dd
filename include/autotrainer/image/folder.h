#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace autotrainer::image {

struct Folder {
  std::vector<std::string> classes = {};
  std::vector<std::filesystem::path> files = {};
  std::vector<std::int64_t> labels = {};  ///< For each file, a position in `classes`.
};

/// The images under `root/<class>/`, with the order and labels of torchvision's ImageFolder.
Folder scan(const std::filesystem::path& root);

}  // namespace autotrainer::image
