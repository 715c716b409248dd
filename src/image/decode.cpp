// Reads an image file and passes it to its format's decoder, or copies pixels from an array.

#include "image/decode.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string_view>
#include <system_error>

#include "autotrainer/base/descriptor.h"
#include "image/row_kernels.h"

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

bool holds_at(Content file, std::size_t position, std::string_view magic) {
  return file.size() >= position + magic.size() &&
         std::memcmp(&file[position], magic.data(), magic.size()) == 0;
}

enum class Format : std::uint8_t { jpeg, png, webp };

Format format_of(Content file) {
  if (holds_at(file, 0, "\xFF\xD8\xFF")) {
    return Format::jpeg;
  }
  if (holds_at(file, 0, "\x89PN")) {
    return Format::png;
  }
  if (holds_at(file, 0, "RIFF") && holds_at(file, 8, "WEBP")) {
    return Format::webp;
  }
  throw Undecodable(file.empty() ? "it is empty" : "it is neither a JPEG nor a PNG nor a WebP");
}

}  // namespace

Content read_file(const std::filesystem::path& file, Scratch& scratch) {
  constexpr off_t kLargestFile = off_t{1} << 31;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor opened(::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts{};
  if (opened.get() < 0 || ::fstat(opened.get(), &facts) != 0) {
    fail_with_errno();
  }
  if (!S_ISREG(facts.st_mode) || facts.st_size > kLargestFile) {
    throw Undecodable("it is no regular file of at most 2 GiB");
  }
  const auto size = static_cast<std::size_t>(facts.st_size);
  scratch.file.resize(std::max(scratch.file.size(), size));
  const auto bytes = std::span(scratch.file).first(size);
  return bytes.first(read_into(opened, bytes));
}

Size size_of(Content file) {
  const auto format = format_of(file);
  return format == Format::jpeg ? size_of_jpeg(file)
                                : (format == Format::png ? size_of_png(file) : size_of_webp(file));
}

bool is_surely_intact(Content file) {
  const auto format = format_of(file);
  return format == Format::jpeg ? is_intact_jpeg(file)
                                : format == Format::png && is_intact_png(file);
}

Picture decode(Content file, const Window& window, Scratch& scratch) {
  const auto format = format_of(file);
  if (format == Format::jpeg) {
    return decode_jpeg(file, window, scratch);
  }
  return (format == Format::png ? decode_png : decode_webp)(file, window, scratch);
}

Picture decode(const Array& array, const Window& window, Scratch& scratch) {
  const auto picture = scratch.take(window);
  const auto [rows, columns] = window;
  const auto next = array.channels == 1 ? 0 : array.channel_stride;
  const auto step = array.column_stride;
  const int width = columns.length();
  for (int row = rows.begin; row < rows.end; ++row) {
    const auto* in = array.data + (row * array.row_stride) + (columns.begin * step);
    Pixel* out = picture.row(row);
    if (step == array.channels && (next == 1 || array.channels == 1)) {
      from_bytes(in, width, array.channels, out);
    } else if (step == 1) {
      from_planes(in, next, width, out);
    } else if (step == sizeof(Pixel) && next == 1) {
      std::memcpy(out, in, (width * sizeof(Pixel)) - 1);  // The last pixel may lack a fourth byte.
    } else {
      for (std::ptrdiff_t x = 0; x < width; ++x) {
        out[x] = pixel_of(in[x * step], in[(x * step) + next], in[(x * step) + (2 * next)]);
      }
    }
  }
  return picture;
}

}  // namespace autotrainer::image
