// Reads an image file and passes it to the JPEG or PNG decoder, or copies pixels from an array.

#include "image/decode.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "autotrainer/base/descriptor.h"

namespace autotrainer::image {
namespace {

[[noreturn]] void fail_with_errno() { throw Undecodable(std::generic_category().message(errno)); }

/// Reads the file into `bytes`, and returns how many bytes were read.
std::size_t read_into(const Descriptor& file, std::span<std::uint8_t> bytes) {
  std::size_t done = 0;
  while (done < bytes.size()) {
    const auto got = TEMP_FAILURE_RETRY(
        ::pread(file.get(), &bytes[done], bytes.size() - done, static_cast<off_t>(done)));
    if (got < 0) {
      fail_with_errno();
    }
    if (got == 0) {
      break;
    }
    done += got;
  }
  return done;
}

std::span<const std::uint8_t> contents(const std::filesystem::path& path, Scratch& scratch) {
  constexpr off_t kLargestFile = off_t{1} << 31;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts{};
  if (file.get() < 0 || ::fstat(file.get(), &facts) != 0) {
    fail_with_errno();
  }
  if (!S_ISREG(facts.st_mode) || facts.st_size > kLargestFile) {
    throw Undecodable("it is no regular file of at most 2 GiB");
  }
  const auto size = static_cast<std::size_t>(facts.st_size);
  scratch.file.resize(std::max(scratch.file.size(), size));
  const auto bytes = std::span(scratch.file).first(size);
  return bytes.first(read_into(file, bytes));
}

bool starts_with(std::span<const std::uint8_t> bytes, const std::array<std::uint8_t, 3>& magic) {
  return bytes.size() >= magic.size() && std::ranges::equal(bytes.first(magic.size()), magic);
}

}  // namespace

Picture decode(const Array& array, const WindowFor& window_for, Scratch& scratch) {
  const auto picture = scratch.take(window_for(array.size));
  const auto [rows, columns] = picture.window;
  const auto next = array.channels == 1 ? 0 : array.channel_stride;
  const auto step = array.column_stride;
  const std::ptrdiff_t width = columns.length();
  for (int row = rows.begin; row < rows.end; ++row) {
    const auto* in = array.data + (row * array.row_stride) + (columns.begin * step);
    Pixel* out = picture.row(row);
    for (std::ptrdiff_t x = 0; x < width; ++x) {
      out[x] = pixel_of(in[x * step], in[(x * step) + next], in[(x * step) + (2 * next)]);
    }
  }
  return picture;
}

Picture decode(const std::filesystem::path& file, const WindowFor& window_for, Scratch& scratch) {
  const auto bytes = contents(file, scratch);
  if (starts_with(bytes, {0xFF, 0xD8, 0xFF})) {
    return decode_jpeg(bytes, window_for, scratch);
  }
  if (starts_with(bytes, {0x89, 'P', 'N'})) {
    return decode_png(bytes, window_for, scratch);
  }
  throw Undecodable(bytes.empty() ? "it is empty" : "it is neither a JPEG nor a PNG");
}

}  // namespace autotrainer::image
