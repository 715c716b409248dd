#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "autotrainer/image/options.h"
#include "image/decode.h"

namespace autotrainer::image {

struct Sample {
  std::variant<std::filesystem::path, Array> source;
  std::int64_t index = 0;  ///< In its data set.
};

/// Images in the order of their samples, each as a plane for each channel.
struct Rendered {
  std::shared_ptr<std::byte> memory = {};
  std::int64_t count = 0;
  Size size = {};
};

/// Called from any thread, by one at a time.
using Allocate = std::function<std::shared_ptr<std::byte>(std::size_t bytes)>;

/// Makes batches on threads. A sample's random parameters follow from the seed, its index and the
/// number of samples before it, so the output is the same for any number of threads.
/// One thread at a time may call it.
class Pipeline {
 public:
  Pipeline(Options options, int channels, std::uint64_t seed, Allocate allocate);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline();

  /// Whether the queue takes another batch. It holds two, or four images for each thread.
  bool has_room() const;
  /// Arrays must stay alive until their batch is taken or the pipeline is gone.
  void submit(std::vector<Sample> samples);
  /// The oldest batch, which it helps to finish. If samples failed, it throws the first one's
  /// error, and the next call goes on with the next batch.
  Rendered take();

 private:
  class Work;

  void require_same_process() const;

  std::unique_ptr<Work> work_;
  int process_;
};

}  // namespace autotrainer::image
