// Scans a folder of class folders for image files, in the order of torchvision's ImageFolder.

#include "autotrainer/image/folder.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "base/text.h"

namespace autotrainer::image {
namespace {

namespace fs = std::filesystem;

bool is_image(const fs::path& path) {
  constexpr std::array<std::string_view, 9> kEndings = {".jpg", ".jpeg", ".png",  ".ppm", ".bmp",
                                                        ".pgm", ".tif",  ".tiff", ".webp"};
  const auto name = lowercase(path.filename().string());
  return std::ranges::any_of(kEndings, [&](auto ending) { return name.ends_with(ending); });
}

std::vector<fs::path> images_under(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& entry :
       fs::recursive_directory_iterator(folder, fs::directory_options::follow_directory_symlink)) {
    if (is_image(entry.path()) && !entry.is_directory()) {
      files.push_back(entry.path());
    }
  }
  std::ranges::sort(files, {}, [](const fs::path& file) {
    return std::pair(file.parent_path().string(), file.filename().string());
  });
  return files;
}

}  // namespace

Folder scan(const fs::path& root) {
  const auto remedy = ". Put each image at " + (root / "<class>" / "<name>.jpg").string() + ".";
  require(fs::is_directory(root), root.string() + " is no folder" + remedy);
  Folder found;
  for (const auto& entry : fs::directory_iterator(root)) {
    if (entry.is_directory()) {
      found.classes.push_back(entry.path().filename().string());
    }
  }
  require(!found.classes.empty(), root.string() + " has no class folders" + remedy);
  std::ranges::sort(found.classes);
  for (std::int64_t label = 0; label < std::ssize(found.classes); ++label) {
    const auto folder = root / found.classes[label];
    const auto files = images_under(folder);
    require(!files.empty(), folder.string() + " holds no image" + remedy);
    found.files.insert(found.files.end(), files.begin(), files.end());
    found.labels.resize(found.files.size(), label);
  }
  return found;
}

}  // namespace autotrainer::image
