// Decodes the needed window of a JPEG file with libjpeg-turbo.

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

// jpeglib.h needs <cstdio> before it, and jerror.h after it.
#include <jpeglib.h>
// This comment keeps the formatter from sorting these includes.
#include <jerror.h>

#include "image/decode.h"

namespace autotrainer::image {
namespace {

/// Throws libjpeg's error as Undecodable. Unwinding through the library leaks nothing, since the
/// decompressor owns all of its memory.
[[noreturn]] void fail(j_common_ptr state) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  state->err->format_message(state, message.data());
  throw Undecodable(message.data());
}

/// Throws for a truncated file, whose missing part libjpeg would paint grey. Other warnings are
/// ignored, as they are in Pillow.
void fail_if_truncated(j_common_ptr state, int /*level*/) {
  if (state->err->msg_code == JWRN_JPEG_EOF) {
    throw Undecodable("it is truncated");
  }
}

struct Decompressor {
  explicit Decompressor(Content file) : Decompressor() {
    jpeg_mem_src(&state, file.data(), file.size());
    jpeg_read_header(&state, TRUE);
    state.out_color_space = state.num_components == 4 ? JCS_CMYK : JCS_EXT_RGBX;
  }
  Decompressor() {
    state.err = jpeg_std_error(&errors);
    errors.error_exit = fail;
    errors.emit_message = fail_if_truncated;
    jpeg_create_decompress(&state);
  }
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  ~Decompressor() { jpeg_destroy_decompress(&state); }

  jpeg_error_mgr errors{};
  jpeg_decompress_struct state{};
};

/// Converts a CMYK pixel to RGB. JPEG files hold their inks inverted, as Adobe's programs write
/// them.
Pixel from_cmyk(Pixel inks) {
  const Pixel light = inks >> 24;
  const auto level = [&](int channel) {
    const Pixel ink = 255 - ((inks >> (8 * channel)) & 255);
    return light - (((ink * light) + 127) / 255);
  };
  return pixel_of(level(0), level(1), level(2));
}

/// Limits decoding to the wanted columns. Returns the columns that will be decoded, which begin at
/// a block's edge.
Span crop_columns(jpeg_decompress_struct& state, Span wanted) {
  // A margin is needed, since colour is interpolated differently at the edge of a crop.
  constexpr int kMargin = 8;
  JDIMENSION first = std::max(0, wanted.begin - kMargin);
  JDIMENSION count = std::min<JDIMENSION>(state.output_width, wanted.end + kMargin) - first;
  jpeg_crop_scanline(&state, &first, &count);
  return {.begin = static_cast<int>(first), .end = static_cast<int>(first + count)};
}

void read_rows(jpeg_decompress_struct& state, const Picture& picture) {
  const auto [rows, columns] = picture.window;
  if (rows.begin > 0) {
    jpeg_skip_scanlines(&state, rows.begin);
  }
  for (int row = rows.begin; row < rows.end; ++row) {
    Pixel* pixels = picture.row(row);
    auto* bytes = reinterpret_cast<JSAMPROW>(pixels);
    if (jpeg_read_scanlines(&state, &bytes, 1) != 1) {
      throw Undecodable("it has too few rows");
    }
    if (state.out_color_space == JCS_CMYK) {
      std::transform(pixels, pixels + columns.length(), pixels, from_cmyk);
    }
  }
}

}  // namespace

Size size_of_jpeg(Content file) {
  const Decompressor decompressor(file);
  return {.height = static_cast<int>(decompressor.state.image_height),
          .width = static_cast<int>(decompressor.state.image_width)};
}

/// Once a single scan has begun, only a marker can make libjpeg fail. Damaged codes give wrong
/// pixels, as in Pillow.
bool is_intact_jpeg(Content file) {
  Decompressor decompressor(file);
  auto& state = decompressor.state;
  if (jpeg_has_multiple_scans(&state) != 0) {
    return false;
  }
  jpeg_start_decompress(&state);
  const auto* last = &file.back();
  for (const auto* next = state.src->next_input_byte; next < last; ++next) {
    next = static_cast<const std::uint8_t*>(std::memchr(next, 0xFF, last - next));
    if (next == nullptr) {
      break;
    }
    const bool is_restart =
        state.restart_interval > 0 && next[1] >= JPEG_RST0 && next[1] < JPEG_RST0 + 8;
    if (next[1] != 0 && !is_restart) {
      return next[1] == JPEG_EOI;
    }
  }
  return false;
}

Picture decode_jpeg(Content file, Window window, Scratch& scratch) {
  Decompressor decompressor(file);
  auto& state = decompressor.state;
  // A file without the end marker may be truncated. Read every row, so that a crop cannot hide
  // that.
  if (!std::ranges::equal(file.last(2), std::array{0xFF, 0xD9})) {
    window.rows.end = static_cast<int>(state.image_height);
  }
  jpeg_start_decompress(&state);
  window.columns = crop_columns(state, window.columns);
  const auto picture = scratch.take(window);
  read_rows(state, picture);
  return picture;
}

}  // namespace autotrainer::image
