// Decodes the needed window of a WebP file with libwebp, in a build that has it.

#include "image/decode.h"

#ifdef AUTOTRAINER_WEBP
#include <webp/decode.h>

#include <algorithm>
#include <cstring>

namespace autotrainer::image {

bool decodes_webp() { return true; }

Size size_of_webp(Content file) {
  WebPBitstreamFeatures features{};
  if (WebPGetFeatures(file.data(), file.size(), &features) != VP8_STATUS_OK) {
    throw Undecodable("its header is damaged");
  }
  if (features.has_animation != 0) {
    throw Undecodable("it is an animation");
  }
  std::uint32_t length = 0;
  std::memcpy(&length, &file[4], sizeof(length));
  if (file.size() - 8 < length) {
    throw Undecodable("it is truncated");
  }
  return {.height = features.height, .width = features.width};
}

Picture decode_webp(Content file, const Window& window, Scratch& scratch) {
  // Colour is stored for pairs of pixels, and interpolated differently at the edge of a crop.
  const auto with_margin = [](Span span, int length) {
    return Span{.begin = std::max(0, span.begin - 2) & ~1, .end = std::min(length, span.end + 2)};
  };
  const auto size = size_of_webp(file);
  const auto picture = scratch.take({.rows = with_margin(window.rows, size.height),
                                     .columns = with_margin(window.columns, size.width)});
  const auto [rows, columns] = picture.window;
  WebPDecoderConfig config{};
  if (WebPInitDecoderConfig(&config) == 0) {
    throw Undecodable("libwebp is of another version");
  }
  config.options.use_cropping = 1;
  config.options.crop_top = rows.begin;
  config.options.crop_left = columns.begin;
  config.options.crop_height = rows.length();
  config.options.crop_width = columns.length();
  config.output.colorspace = MODE_RGBA;
  config.output.is_external_memory = 1;
  config.output.u.RGBA = {.rgba = reinterpret_cast<std::uint8_t*>(picture.data),
                          .stride = static_cast<int>(picture.stride * sizeof(Pixel)),
                          .size = picture.stride * rows.length() * sizeof(Pixel)};
  if (WebPDecode(file.data(), file.size(), &config) != VP8_STATUS_OK) {
    throw Undecodable("it is damaged");
  }
  return picture;
}

}  // namespace autotrainer::image

#else

namespace autotrainer::image {

bool decodes_webp() { return false; }

Size size_of_webp(Content /*file*/) { throw Undecodable("autotrainer was built without libwebp"); }

Picture decode_webp(Content file, const Window& /*window*/, Scratch& scratch) {
  return scratch.take(whole(size_of_webp(file)));
}

}  // namespace autotrainer::image

#endif
