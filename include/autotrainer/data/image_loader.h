#pragma once

#include <filesystem>

#include "autotrainer/data/loader.h"
#include "autotrainer/image/folder.h"
#include "autotrainer/image/options.h"

namespace autotrainer {

/// Batches of images, decoded and transformed on threads, as (batch, channel, height, width).
/// The random parameters follow from torch's seed, and not from the number of threads.
class ImageLoader : public Loader {
 public:
  /// Files, read as RGB: `image::scan("train")`, or a list of the program's own. Without labels,
  /// batches have no targets.
  ImageLoader(image::Folder folder, image::Options images, const LoaderOptions& options);

  /// Bytes in host memory, as (sample, height, width) or (sample, height, width, channel), with
  /// any strides. `targets` may be undefined. The tensors are shared, not copied.
  ImageLoader(const at::Tensor& pixels, const at::Tensor& targets, image::Options images,
              const LoaderOptions& options);
};

}  // namespace autotrainer
