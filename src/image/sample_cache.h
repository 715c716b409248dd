#pragma once

// Declares the cache of decoded images: one file, which any number of threads and processes share.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "autotrainer/base/descriptor.h"
#include "image/picture.h"

#pragma GCC visibility push(default)
namespace autotrainer::image {

std::uint64_t hash_of(std::span<const std::byte> bytes);

/// Keeps images by a key that follows from their content, so that none is ever out of date. Each
/// row has a checksum, and whatever is damaged or could not be written is simply not found. Nothing
/// is evicted, since an epoch needs every image equally often.
class SampleCache {
 public:
  struct Entry {
    std::uint64_t key = 0;
    Size size = {};
    int channels = 0;
  };

  /// Opens or makes a cache's file, which grows to `limit` bytes at most. One that is already
  /// larger is emptied. With `may_be_stale`, so is one that is full and has none of the first
  /// images asked for. Throws std::invalid_argument if it cannot be opened.
  SampleCache(const std::filesystem::path& file, std::int64_t limit, bool may_be_stale = false);

  /// Returns at least that window of the image, if it is here and intact.
  std::optional<Picture> find(const Entry& entry, const Window& window, Scratch& scratch) const;
  bool has_room_for(const Entry& entry) const;
  /// Adds a whole image if there is room.
  void add(const Entry& entry, const Picture& picture) const;

  /// Remember that the file with this key has been decoded without an error.
  void mark_intact(std::uint64_t key) const;
  bool is_intact(std::uint64_t key) const;

  std::int64_t hits() const { return hits_; }
  /// Returns the error number of the last write that failed, or 0.
  int write_error() const { return write_error_; }

 private:
  struct Slot;

  std::optional<Slot> slot_of(std::uint64_t key) const;
  void append(std::uint64_t key, std::span<const std::uint8_t> bytes) const;
  void empty_if_of_no_use() const;
  void empty() const;

  Descriptor file_;
  std::int64_t limit_;
  std::int64_t buckets_ = 0;
  mutable std::atomic<std::int64_t> hits_ = 0;
  mutable std::atomic<std::int64_t> misses_when_full_ = 0;
  mutable std::atomic<int> write_error_ = 0;
  bool may_be_stale_;
};

}  // namespace autotrainer::image
#pragma GCC visibility pop
