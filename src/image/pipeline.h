#pragma once

// Declares the pipeline that decodes and transforms batches of images on threads, without torch.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "autotrainer/image/options.h"
#include "image/decode.h"
#include "image/form.h"
#include "image/sample_cache.h"

namespace autotrainer::image {

struct Sample {
  std::variant<std::filesystem::path, Array> source;
  std::int64_t index = 0;  ///< The sample's index in its data set.
};

/// A finished batch: images in the order of their samples, each with one plane for each channel.
struct Rendered {
  std::shared_ptr<std::byte> memory = {};
  std::int64_t count = 0;
  Size size = {};
  Form form = {};
};

/// Allocates a batch's memory. Any thread may call it, but only one at a time.
using Allocate = std::function<std::shared_ptr<std::byte>(std::size_t bytes)>;

/// Makes batches of images on threads. A sample's random parameters follow from the seed, its index
/// and the number of samples before it, so the output is the same for any number of threads. Only
/// one thread at a time may call its methods.
class Pipeline {
 public:
  /// The cache, if there is one, is for files.
  Pipeline(Options options, int channels, std::uint64_t seed, Allocate allocate,
           std::shared_ptr<const SampleCache> cache = {});
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline();

  /// Returns whether the queue can take another batch. It holds two batches, or four images for
  /// each thread if that is more.
  bool has_room() const;
  /// Queues a batch. Its arrays must stay alive until it is taken or the pipeline is destroyed.
  void submit(std::vector<Sample> samples);
  /// Returns the oldest batch, and helps to finish it. If samples failed, it throws the first one's
  /// error, and the next call goes on with the next batch.
  Rendered take();

 private:
  class Work;

  void require_same_process() const;

  std::unique_ptr<Work> work_;
  int process_;
};

}  // namespace autotrainer::image
