// Checks files before their decoding is put off, and carries out a batch's plans on threads.

#include "image/image_job.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <utility>

namespace autotrainer::image {

IntactFile::IntactFile(Content content, Size size, std::shared_ptr<const SampleCache> cache)
    : cache_(std::move(cache)),
      source_{.pixels = content,
              .size = size,
              .cache = cache_.get(),
              .key = cache_ ? hash_of(std::as_bytes(content)) : 0} {
  if (size_of(content) != size) {
    throw Undecodable("it is not of the expected size");
  }
  if (is_surely_intact(content) || (cache_ && cache_->is_intact(source_.key))) {
    return;
  }
  const auto picture = decode(content, whole(size), decoded_);
  source_.pixels = Array{.data = reinterpret_cast<const std::uint8_t*>(picture.data),
                         .size = size,
                         .row_stride = picture.stride * std::ptrdiff_t{sizeof(Pixel)},
                         .column_stride = sizeof(Pixel),
                         .channel_stride = 1};
  if (cache_) {
    cache_->mark_intact(source_.key);
  }
}

void run(std::span<Job> jobs, int helpers) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&](Scratch& scratch) {
    for (auto number = next++; number < jobs.size(); number = next++) {
      auto& job = jobs[number];
      try {
        execute(*job.plan, job.source, scratch, job.out);
      } catch (...) {
        job.error = std::current_exception();
      }
    }
  };
  // The memory outlives the helpers, since fresh pages would cost as much as an image does. The
  // helpers do not outlive the call, and so a fork finds none.
  thread_local std::vector<Scratch> memory;
  const auto count = std::min<std::size_t>(helpers, jobs.size() / 2);
  memory.resize(std::max(memory.size(), count + 1));
  std::vector<std::jthread> threads;
  try {
    while (threads.size() < count) {
      threads.emplace_back(work, std::ref(memory[threads.size() + 1]));
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
  }
  work(memory[0]);
}

}  // namespace autotrainer::image
