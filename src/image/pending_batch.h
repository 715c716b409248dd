#pragma once

#include <exception>
#include <mutex>
#include <string>
#include <vector>

#include "image/execution.h"
#include "image/pipeline.h"

namespace autotrainer::image {

/// Holds a batch of images while they are decoded and transformed. Several threads may render
/// different samples of it at the same time.
class PendingBatch {
 public:
  struct Shared {
    std::vector<Transform> transforms;  ///< All of them, up to the normalized tensor.
    Options options;
    std::shared_ptr<const SampleCache> cache;
    int channels;
    Allocate allocate;
  };

  PendingBatch(std::vector<Sample> samples, std::uint64_t seed, const Shared& shared);

  std::size_t size() const { return samples_.size(); }
  /// Returns how many samples a thread should claim at a time.
  std::size_t grain() const;

  /// Decodes and transforms one sample. An error is kept for `finish`.
  void render(std::size_t position, Scratch& scratch) noexcept;
  /// Returns the batch, after passing undecodable files to the options' decoder. Call it once every
  /// sample is rendered.
  Rendered finish(Scratch& scratch);

 private:
  Source source_of(std::size_t position, Scratch& scratch) const;
  void render_from(const Source& source, std::size_t position, Scratch& scratch);
  std::byte* place_for(std::size_t position, const Plan& plan);
  void settle(std::size_t position, Scratch& scratch);
  std::string name_of(std::size_t position) const;

  std::vector<Sample> samples_;
  std::uint64_t seed_;
  const Shared& shared_;
  std::vector<std::exception_ptr> errors_;
  std::mutex mutex_;  ///< Guards the two members below, which the first finished image sets.
  Rendered batch_;
  std::size_t first_ready_ = 0;
};

}  // namespace autotrainer::image
