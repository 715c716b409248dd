// Decodes the needed rows of a PNG file with libpng.

#include <png.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <new>

#include "image/decode.h"

namespace autotrainer::image {
namespace {

/// Throws libpng's error as Undecodable. Unwinding through the library leaks nothing, since the
/// reader owns all of its memory.
[[noreturn]] void fail(png_structp /*state*/, png_const_charp message) {
  throw Undecodable(message);
}

void ignore(png_structp /*state*/, png_const_charp /*message*/) {}

void supply(png_structp state, png_bytep out, std::size_t count) {
  auto& rest = *static_cast<Content*>(png_get_io_ptr(state));
  if (count > rest.size()) {
    throw Undecodable("it is truncated");
  }
  std::ranges::copy(rest.first(count), out);
  rest = rest.subspan(count);
}

struct Reader {
  Reader() = default;
  explicit Reader(Content file) : Reader() {
    if (info == nullptr) {
      throw std::bad_alloc();
    }
    rest = file;
    png_set_read_fn(state, &rest, supply);
    png_read_info(state, info);
  }
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { png_destroy_read_struct(&state, &info, nullptr); }

  Size size() const {
    return {.height = static_cast<int>(png_get_image_height(state, info)),
            .width = static_cast<int>(png_get_image_width(state, info))};
  }

  Content rest;
  png_structp state = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, fail, ignore);
  png_infop info = png_create_info_struct(state);
};

/// Sets libpng to produce our pixel format, and returns the number of passes over the rows. Alpha
/// is dropped, not blended, and gamma is ignored.
int ask_for_pixels(Reader& reader) {
  if (png_get_bit_depth(reader.state, reader.info) == 16 &&
      png_get_color_type(reader.state, reader.info) == PNG_COLOR_TYPE_GRAY) {
    throw Undecodable("it is a 16-bit grey PNG, whose range of levels is unknown");
  }
  png_set_expand(reader.state);
  png_set_strip_16(reader.state);
  png_set_gray_to_rgb(reader.state);
  png_set_filler(reader.state, 0, PNG_FILLER_AFTER);
  const int passes = png_set_interlace_handling(reader.state);
  png_read_update_info(reader.state, reader.info);
  return passes;
}

bool has_end_marker(Content file) {
  constexpr std::array<std::uint8_t, 4> kEnd = {'I', 'E', 'N', 'D'};
  return std::ranges::equal(file.last(8).first(4), kEnd);
}

}  // namespace

Size size_of_png(Content file) { return Reader(file).size(); }

/// A chunk is its length, its name, its data and a checksum of the last two.
bool is_intact_png(Content file) {
  constexpr std::size_t kFrame = 12;
  Reader reader(file);
  ask_for_pixels(reader);
  auto rest = file.subspan(8);
  while (rest.size() >= kFrame) {
    const std::size_t length = png_get_uint_32(rest.data());
    if (length > rest.size() - kFrame ||
        crc32_z(0, &rest[4], length + 4) != png_get_uint_32(&rest[length + 8])) {
      return false;
    }
    rest = rest.subspan(length + kFrame);
  }
  return rest.empty() && has_end_marker(file);
}

Picture decode_png(Content file, const Window& window, Scratch& scratch) {
  Reader reader(file);
  const auto [height, width] = reader.size();
  const auto rows = window.rows;
  const int passes = ask_for_pixels(reader);
  const auto picture = scratch.take({.rows = rows, .columns = {.end = width}});
  const int last = passes == 1 && has_end_marker(file) ? rows.end : height;
  for (int pass = 0; pass < passes; ++pass) {
    for (int row = 0; row < last; ++row) {
      Pixel* pixels = row >= rows.begin && row < rows.end ? picture.row(row) : nullptr;
      png_read_row(reader.state, reinterpret_cast<png_bytep>(pixels), nullptr);
    }
  }
  return picture;
}

}  // namespace autotrainer::image
