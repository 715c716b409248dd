#pragma once

#include <filesystem>

#include "autotrainer/data/loader.h"
#include "autotrainer/image/folder.h"
#include "autotrainer/image/options.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Loads batches of images as (batch, channel, height, width), decoding and transforming them on
/// threads. The random parameters depend on torch's seed, and not on the number of threads.
class ImageLoader : public Loader {
 public:
  /// Loads files as RGB, from `image::scan("train")` or the program's own list. Without labels,
  /// batches have no targets.
  ImageLoader(image::Folder folder, image::Options images, const LoaderOptions& options);

  /// Loads images from bytes in host memory, as (sample, height, width) or (sample, height, width,
  /// channel), with any strides. `targets` may be undefined. The tensors are shared, not copied.
  ImageLoader(const at::Tensor& pixels, const at::Tensor& targets, image::Options images,
              const LoaderOptions& options);
};

}  // namespace autotrainer
#pragma GCC visibility pop
