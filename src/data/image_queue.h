#pragma once

// Declares the adapter between torch's tensors and the image pipeline, which does not use torch.

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <memory>

#include "autotrainer/data/gather.h"
#include "autotrainer/image/options.h"

#pragma GCC visibility push(default)
namespace autotrainer {

namespace image {
class Pipeline;
class SampleCache;
}  // namespace image

/// Runs the image pipeline for one epoch and returns its batches as tensors. The destructor ends
/// the pipeline's threads.
class ImageQueue {
 public:
  /// Starts the pipeline. `pixels` is as for ImageLoader, or undefined for files. Batches that are
  /// bound for a GPU are pinned.
  ImageQueue(const at::Tensor& pixels, image::Options options, std::uint64_t seed,
             c10::Device bound_for, std::shared_ptr<const image::SampleCache> cache = {});
  ImageQueue(const ImageQueue&) = delete;
  ImageQueue& operator=(const ImageQueue&) = delete;
  ~ImageQueue();

  bool has_room() const;
  /// Queues a batch. `files` has a path for each index, or is empty for images in memory.
  void submit(const Indices& indices, std::vector<std::filesystem::path> files);
  at::Tensor take();

 private:
  at::Tensor pixels_;
  bool pinned_;
  /// The pipeline is declared last, so that its threads end first.
  std::unique_ptr<image::Pipeline> pipeline_;
};

/// Returns how many threads may work on images beside the one that takes the batches.
int spare_cores();

/// Throws std::invalid_argument unless an ImageQueue accepts these arguments.
void validate_images(const at::Tensor& pixels, const image::Options& options);

}  // namespace autotrainer
#pragma GCC visibility pop
