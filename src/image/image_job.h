#pragma once

// Declares single images whose plans are drawn at once and carried out later, a batch at a time.
// They serve data sets whose own code opens each image and calls its transforms.

#include <cstddef>
#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "image/execution.h"

#pragma GCC visibility push(default)
namespace autotrainer::image {

/// A file that is known to decode, so that decoding can wait until its crop is known.
class IntactFile {
 public:
  /// Throws if the file is not of that size, or does not decode. Where its structure cannot tell
  /// that, it is decoded now. The content must outlive this.
  IntactFile(Content content, Size size, std::shared_ptr<const SampleCache> cache);

  const Source& source() const { return source_; }
  bool is_decoded() const { return std::holds_alternative<Array>(source_.pixels); }

 private:
  std::shared_ptr<const SampleCache> cache_;
  Source source_;
  Scratch decoded_;
};

struct Job {
  const Plan* plan;
  Source source;
  std::byte* out;
  std::exception_ptr error = {};
};

/// Carries out the jobs on the calling thread and up to `helpers` more, and keeps each one's error.
void run(std::span<Job> jobs, int helpers);

}  // namespace autotrainer::image
#pragma GCC visibility pop
