// Decodes the needed window of a JPEG file with libjpeg-turbo.

#include <algorithm>
#include <array>
#include <cstdio>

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

Picture decode_jpeg(std::span<const std::uint8_t> file, const WindowFor& window_for,
                    Scratch& scratch) {
  Decompressor decompressor;
  auto& state = decompressor.state;
  jpeg_mem_src(&state, file.data(), file.size());
  jpeg_read_header(&state, TRUE);
  const auto height = static_cast<int>(state.image_height);
  auto window = window_for({.height = height, .width = static_cast<int>(state.image_width)});
  // A file without the end marker may be truncated. Read every row, so that a crop cannot hide
  // that.
  if (!std::ranges::equal(file.last(2), std::array{0xFF, 0xD9})) {
    window.rows.end = height;
  }
  state.out_color_space = state.num_components == 4 ? JCS_CMYK : JCS_EXT_RGBX;
  jpeg_start_decompress(&state);
  window.columns = crop_columns(state, window.columns);
  const auto picture = scratch.take(window);
  read_rows(state, picture);
  return picture;
}

}  // namespace autotrainer::image
