#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <memory>

#include "autotrainer/data/gather.h"
#include "autotrainer/image/options.h"

namespace autotrainer {

namespace image {
class Pipeline;
}

/// One epoch of the image pipeline, as tensors. Its threads end with it.
class ImageQueue {
 public:
  /// `pixels` are as for ImageLoader, or undefined for files. Batches that are bound for a GPU are
  /// pinned.
  ImageQueue(const at::Tensor& pixels, image::Options options, std::uint64_t seed,
             c10::Device bound_for);
  ImageQueue(const ImageQueue&) = delete;
  ImageQueue& operator=(const ImageQueue&) = delete;
  ~ImageQueue();

  bool has_room() const;
  /// `files` has a path for each index, or none for `pixels`.
  void submit(const Indices& indices, std::vector<std::filesystem::path> files);
  at::Tensor take();

 private:
  at::Tensor pixels_;
  at::ScalarType type_;
  bool pinned_;
  std::unique_ptr<image::Pipeline> pipeline_;  ///< Last, so that its threads end first.
};

/// Throws std::invalid_argument unless an ImageQueue takes them.
void validate_images(const at::Tensor& pixels, const image::Options& options);

}  // namespace autotrainer
