// Keeps decoded images in one file: the number of buckets, a hash table of keys and offsets in
// those buckets, and then the images' rows.
//
// The file is read and written by calls, not mapped, since a full disk or a shortened file would
// then end the process. Readers take no lock, as the checksums catch whatever they see half done.

#include "image/sample_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <string_view>
#include <system_error>
#include <vector>

#include "base/errors.h"
#include "image/dice.h"
#include "image/row_kernels.h"

namespace autotrainer::image {

struct SampleCache::Slot {
  std::uint64_t key = 0;  ///< 0 in a free slot.
  std::int64_t offset = 0;
};

namespace {

constexpr std::int64_t kSlotBytes = 16;
constexpr std::size_t kSlotsInBucket = 16;
constexpr std::int64_t kChecksumBytes = sizeof(std::uint64_t);

constexpr std::int64_t kBucketBytes = kSlotsInBucket * kSlotBytes;
constexpr std::int64_t kHeaderBytes = sizeof(std::int64_t);

/// The table takes a 256th of the limit, which is a slot for each 4 KiB. It is sparse in the file.
std::int64_t buckets_for(std::int64_t limit) { return 1 + (limit >> 16); }

std::int64_t start_of_bucket(std::uint64_t number) {
  return kHeaderBytes + (static_cast<std::int64_t>(number) * kBucketBytes);
}

std::int64_t row_bytes(const SampleCache::Entry& entry) {
  return kChecksumBytes + (std::int64_t{entry.size.width} * entry.channels);
}

/// A row that has moved, or belongs to another image, fails its checksum too.
std::uint64_t seal_of(const SampleCache::Entry& entry, int row, const std::uint8_t* stored) {
  const auto pixels = std::span(stored, row_bytes(entry)).subspan(kChecksumBytes);
  return mixed(entry.key, row) ^ checksum_of(pixels);
}

std::int64_t length_of(const Descriptor& file) {
  struct stat facts{};
  return ::fstat(file.get(), &facts) == 0 ? facts.st_size : 0;
}

template <typename Value>
bool read_at(const Descriptor& file, std::span<Value> values, std::int64_t offset) {
  return TEMP_FAILURE_RETRY(::pread(file.get(), values.data(), values.size_bytes(), offset)) ==
         static_cast<ssize_t>(values.size_bytes());
}

/// Returns 0, or the number of the error.
int write_at(const Descriptor& file, std::span<const std::byte> bytes, std::int64_t offset) {
  const auto done = TEMP_FAILURE_RETRY(::pwrite(file.get(), bytes.data(), bytes.size(), offset));
  return done == std::ssize(bytes) ? 0 : (done < 0 ? errno : ENOSPC);
}

/// Keeps other writers out. The file is opened anew, since the threads and forks that share a
/// descriptor would share its lock too.
class WriteLock {
 public:
  explicit WriteLock(const Descriptor& file)
      : own_(::open(("/proc/self/fd/" + std::to_string(file.get())).c_str(), O_RDWR | O_CLOEXEC)) {
    TEMP_FAILURE_RETRY(::flock(own_.get(), LOCK_EX));
  }
  WriteLock(const WriteLock&) = delete;
  WriteLock& operator=(const WriteLock&) = delete;
  ~WriteLock() { ::flock(own_.get(), LOCK_UN); }

 private:
  Descriptor own_;
};

}  // namespace

std::uint64_t hash_of(std::span<const std::byte> bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

SampleCache::SampleCache(const std::filesystem::path& file, std::int64_t limit, bool may_be_stale)
    : file_(::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)), limit_(limit) {
  const auto cause = std::generic_category().message(errno);
  require(file_.get() >= 0, "Cannot open the cache " + file.string() + ": " + cause +
                                ". Give a folder that you can write to.");
  const WriteLock lock(file_);
  const auto wanted = buckets_for(limit);
  const bool is_usable = read_at(file_, std::span(&buckets_, 1), 0) && buckets_ > wanted / 8 &&
                         buckets_ <= wanted * 8 && length_of(file_) <= limit;
  if (!is_usable) {
    buckets_ = wanted;
    write_error_ = ::ftruncate(file_.get(), 0) == 0
                       ? write_at(file_, std::as_bytes(std::span(&buckets_, 1)), 0)
                       : errno;
  }
  may_be_stale_ = may_be_stale && length_of(file_) > kHeaderBytes;
}

std::optional<SampleCache::Slot> SampleCache::slot_of(std::uint64_t key) const {
  std::array<Slot, kSlotsInBucket> bucket{};
  read_at(file_, std::span<Slot>(bucket), start_of_bucket(key % buckets_));
  const auto slot = std::ranges::find(bucket, key, &Slot::key);
  const bool is_valid = slot != bucket.end() && slot->offset > 0 && slot->offset <= limit_;
  return is_valid ? std::optional(*slot) : std::nullopt;
}

std::optional<Picture> SampleCache::find(const Entry& entry, const Window& window,
                                         Scratch& scratch) const {
  const auto slot = slot_of(entry.key);
  if (!slot) {
    empty_if_of_no_use();
    return {};
  }
  const auto pitch = row_bytes(entry);
  const auto [rows, columns] = window;
  scratch.stored.resize(std::max<std::size_t>(scratch.stored.size(), pitch * rows.length()));
  const auto stored = std::span(scratch.stored).first(pitch * rows.length());
  if (!read_at(file_, stored, slot->offset + (rows.begin * pitch))) {
    return {};
  }
  const auto picture = scratch.take(window);
  for (int row = rows.begin; row < rows.end; ++row) {
    const auto* bytes = &stored[(row - rows.begin) * pitch];
    if (const auto sum = seal_of(entry, row, bytes); std::memcmp(&sum, bytes, sizeof(sum)) != 0) {
      return {};
    }
    from_bytes(bytes + kChecksumBytes + (std::ptrdiff_t{columns.begin} * entry.channels),
               columns.length(), entry.channels, picture.row(row));
  }
  ++hits_;
  return picture;
}

/// A cache that an earlier run has filled with other images would be of no use for ever.
void SampleCache::empty_if_of_no_use() const {
  constexpr std::int64_t kMissesOfAnotherRun = 256;
  if (may_be_stale_ && hits_ == 0 && misses_when_full_ >= kMissesOfAnotherRun &&
      misses_when_full_.exchange(-(std::int64_t{1} << 62)) > 0) {
    empty();
  }
}

void SampleCache::empty() const {
  const WriteLock lock(file_);
  write_error_ = ::ftruncate(file_.get(), kHeaderBytes) == 0 ? 0 : errno;
}

bool SampleCache::has_room_for(const Entry& entry) const {
  const auto end = std::max(length_of(file_), start_of_bucket(buckets_));
  const bool has_room = write_error_ == 0 && end + (row_bytes(entry) * entry.size.height) <= limit_;
  misses_when_full_ += has_room ? 0 : 1;
  return has_room;
}

void SampleCache::add(const Entry& entry, const Picture& picture) const {
  const auto pitch = row_bytes(entry);
  std::vector<std::uint8_t> stored(pitch * entry.size.height);
  for (int row = 0; row < entry.size.height; ++row) {
    auto* bytes = &stored[row * pitch];
    to_bytes(picture.row(row), entry.size.width, entry.channels, bytes + kChecksumBytes);
    const auto sum = seal_of(entry, row, bytes);
    std::memcpy(bytes, &sum, sizeof(sum));
  }
  append(entry.key, stored);
}

void SampleCache::append(std::uint64_t key, std::span<const std::uint8_t> bytes) const {
  const WriteLock lock(file_);
  const Slot added{.key = key, .offset = std::max(length_of(file_), start_of_bucket(buckets_))};
  if (write_error_ != 0 || added.offset + std::ssize(bytes) > limit_) {
    return;
  }
  std::array<Slot, kSlotsInBucket> bucket{};
  read_at(file_, std::span<Slot>(bucket), start_of_bucket(key % buckets_));
  auto slot = std::ranges::find_if(bucket, [&](auto& s) { return s.key == key || s.key == 0; });
  // In a bucket that is full, perhaps of rubbish, some slot has to give way.
  *(slot != bucket.end() ? slot : bucket.begin() + (key >> 60)) = added;
  int error = write_at(file_, std::as_bytes(bytes), added.offset);
  if (error != 0) {  // The disk is full, and a checkpoint needs it more than we do.
    write_error_ = ::ftruncate(file_.get(), kHeaderBytes) == 0 ? error : errno;
  } else {
    write_error_ =
        write_at(file_, std::as_bytes(std::span(bucket)), start_of_bucket(key % buckets_));
  }
}

void SampleCache::mark_intact(std::uint64_t key) const { append(key, {}); }

bool SampleCache::is_intact(std::uint64_t key) const { return slot_of(key).has_value(); }

}  // namespace autotrainer::image
