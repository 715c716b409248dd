// Runs the image pipeline's worker threads and its queue of batches.

#include "image/pipeline.h"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <thread>

#include "base/errors.h"
#include "image/dice.h"
#include "image/pending_batch.h"

namespace autotrainer::image {

class Pipeline::Work {
 public:
  Work(Options options, int channels, std::uint64_t seed, Allocate allocate,
       std::shared_ptr<const SampleCache> cache)
      : shared_{.transforms = transforms_to_tensor(options, channels),
                .options = std::move(options),
                .cache = std::move(cache),
                .channels = channels,
                .allocate =
                    [this, allocate = std::move(allocate)](std::size_t bytes) {
                      const std::scoped_lock lock(allocation_);
                      return allocate(bytes);
                    }},
        seed_(seed) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  ~Work() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    submitted_.notify_all();
    for (auto& thread : threads_) {
      thread.join();
    }
  }

  void start() {
    for (int i = 0; i < shared_.options.threads.value_or(0); ++i) {
      threads_.emplace_back([this] { serve(); });
    }
  }

  /// Only the caller's thread adds and removes entries, so it may count them without the lock.
  bool has_room() const { return queue_.size() < 2 || queued_samples_ < 4 * threads_.size(); }

  void submit(std::vector<Sample> samples) {
    require(!samples.empty(), "A batch of images is empty. Check the sampler.");
    require(has_room(), "The queue of batches is full. Take one first.");
    const auto count = samples.size();
    auto batch =
        std::make_unique<PendingBatch>(std::move(samples), mixed(seed_, samples_so_far_), shared_);
    samples_so_far_ += count;
    queued_samples_ += count;
    {
      const std::scoped_lock lock(mutex_);
      queue_.push_back({.batch = std::move(batch)});
    }
    submitted_.notify_all();
  }

  Rendered take() {
    require(!queue_.empty(), "No batch is queued. Submit one first.");
    std::unique_lock lock(mutex_);
    auto& oldest = queue_.front();
    while (oldest.has_work()) {
      render_some(oldest, lock, scratch_);
    }
    finished_.wait(lock, [&] { return oldest.done == oldest.batch->size(); });
    const auto batch = std::move(oldest.batch);
    queue_.pop_front();
    lock.unlock();
    queued_samples_ -= batch->size();
    return batch->finish(scratch_);
  }

 private:
  struct Entry {
    std::unique_ptr<PendingBatch> batch;
    std::size_t claimed = 0;
    std::size_t done = 0;

    bool has_work() const { return claimed < batch->size(); }
  };

  /// Renders some of the entry's samples with the lock released. The entry stays valid meanwhile,
  /// since an unfinished one cannot be taken and a deque does not move its elements.
  void render_some(Entry& entry, std::unique_lock<std::mutex>& lock, Scratch& scratch) {
    const auto begin = entry.claimed;
    const auto end = entry.claimed = std::min(entry.batch->size(), begin + entry.batch->grain());
    lock.unlock();
    for (auto position = begin; position < end; ++position) {
      entry.batch->render(position, scratch);
    }
    lock.lock();
    entry.done += end - begin;
    if (entry.done == entry.batch->size()) {
      finished_.notify_one();
    }
  }

  void serve() {
    Scratch scratch;
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      if (const auto entry = std::ranges::find_if(queue_, &Entry::has_work);
          entry != queue_.end()) {
        render_some(*entry, lock, scratch);
      } else {
        submitted_.wait(lock);
      }
    }
  }

  std::mutex allocation_;
  PendingBatch::Shared shared_;
  std::uint64_t seed_;
  std::size_t samples_so_far_ = 0;
  std::size_t queued_samples_ = 0;
  Scratch scratch_;

  std::mutex mutex_;
  std::condition_variable submitted_;
  std::condition_variable finished_;
  std::deque<Entry> queue_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

Pipeline::Pipeline(Options options, int channels, std::uint64_t seed, Allocate allocate,
                   std::shared_ptr<const SampleCache> cache)
    : process_(::getpid()) {
  validate(options, channels);
  work_ = std::make_unique<Work>(std::move(options), channels, seed, std::move(allocate),
                                 std::move(cache));
  work_->start();
}

Pipeline::~Pipeline() {
  // A forked child has no threads to join, and their locks may be held.
  if (::getpid() != process_) {
    [[maybe_unused]] const auto* abandoned = work_.release();
  }
}

bool Pipeline::has_room() const { return work_->has_room(); }

void Pipeline::submit(std::vector<Sample> samples) {
  require_same_process();
  work_->submit(std::move(samples));
}

Rendered Pipeline::take() {
  require_same_process();
  return work_->take();
}

void Pipeline::require_same_process() const {
  require(::getpid() == process_,
          "This epoch of images was begun in another process. Begin a new one after the fork.");
}

}  // namespace autotrainer::image
