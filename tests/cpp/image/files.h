#pragma once

// Image files and pipelines for the tests. They are built under the sanitizers.

#include <png.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>

#ifdef AUTOTRAINER_WEBP
#include <webp/encode.h>
#endif

// jpeglib.h needs <cstdio> before it.
#include <jpeglib.h>

#include "catch.h"
#include "image/pipeline.h"
#include "image/plan.h"
#include "image/rendering.h"
#include "support.h"

using namespace autotrainer::image;
using Bytes = std::vector<std::uint8_t>;

inline Bytes noise(Size size, int channels, unsigned seed) {
  std::mt19937 random(seed);
  Bytes bytes(static_cast<std::size_t>(size.height) * size.width * channels);
  std::ranges::generate(bytes, [&] { return random(); });
  return bytes;
}

struct JpegKind {
  int channels = 3;
  int across = 2;  ///< Subsampling of the colour.
  int down = 2;
  bool progressive = false;
};

inline Bytes jpeg_of(Size size, const JpegKind& kind = {}, unsigned seed = 0) {
  jpeg_error_mgr errors{};
  jpeg_compress_struct state{.err = jpeg_std_error(&errors)};
  jpeg_create_compress(&state);
  unsigned char* file = nullptr;
  unsigned long length = 0;
  jpeg_mem_dest(&state, &file, &length);
  state.image_height = size.height;
  state.image_width = size.width;
  state.input_components = kind.channels;
  state.in_color_space =
      kind.channels == 3 ? JCS_RGB : (kind.channels == 1 ? JCS_GRAYSCALE : JCS_CMYK);
  jpeg_set_defaults(&state);
  state.comp_info[0].h_samp_factor = kind.across;
  state.comp_info[0].v_samp_factor = kind.down;
  if (kind.progressive) {
    jpeg_simple_progression(&state);
  }
  jpeg_start_compress(&state, TRUE);
  auto pixels = noise(size, kind.channels, seed);
  for (std::size_t first = 0; first < pixels.size(); first += pixels.size() / size.height) {
    auto* row = &pixels[first];
    jpeg_write_scanlines(&state, &row, 1);
  }
  jpeg_finish_compress(&state);
  jpeg_destroy_compress(&state);
  Bytes bytes(file, file + length);
  std::free(file);
  return bytes;
}

inline Bytes png_of(Size size, bool interlaced, unsigned seed = 0) {
  Bytes file;
  auto* state = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  auto* info = png_create_info_struct(state);
  const auto append = [](png_structp from, png_bytep bytes, std::size_t count) {
    std::copy_n(bytes, count, std::back_inserter(*static_cast<Bytes*>(png_get_io_ptr(from))));
  };
  png_set_write_fn(state, &file, append, [](png_structp /*state*/) {});
  png_set_IHDR(state, info, size.width, size.height, 8, PNG_COLOR_TYPE_RGB,
               interlaced ? PNG_INTERLACE_ADAM7 : PNG_INTERLACE_NONE, 0, 0);
  auto pixels = noise(size, 3, seed);
  std::vector<png_bytep> rows(size.height);
  for (std::size_t row = 0; row < rows.size(); ++row) {
    rows[row] = &pixels[row * 3 * size.width];
  }
  png_set_rows(state, info, rows.data());
  png_write_png(state, info, PNG_TRANSFORM_IDENTITY, nullptr);
  png_destroy_write_struct(&state, &info);
  return file;
}

/// Returns a lossy and a lossless file, in a build that has libwebp.
inline std::vector<Bytes> webps_of([[maybe_unused]] Size size) {
  std::vector<Bytes> files;
#ifdef AUTOTRAINER_WEBP
  const auto pixels = noise(size, 3, 5);
  const auto [height, width] = size;
  for (const bool is_lossy : {true, false}) {
    std::uint8_t* file = nullptr;
    const auto length = is_lossy
                            ? WebPEncodeRGB(pixels.data(), width, height, 3 * width, 70, &file)
                            : WebPEncodeLosslessRGB(pixels.data(), width, height, 3 * width, &file);
    files.emplace_back(file, file + length);
    WebPFree(file);
  }
#endif
  return files;
}

inline std::vector<Bytes> files_of_every_kind(Size size) {
  std::vector<Bytes> files = {jpeg_of(size),
                              jpeg_of(size, {.across = 1, .down = 1}),
                              jpeg_of(size, {.across = 2, .down = 1}),
                              jpeg_of(size, {.across = 1, .down = 2}),
                              jpeg_of(size, {.across = 4, .down = 1}),
                              jpeg_of(size, {.progressive = true}),
                              jpeg_of(size, {.channels = 1}),
                              jpeg_of(size, {.channels = 4}),
                              png_of(size, false),
                              png_of(size, true)};
  std::ranges::move(webps_of(size), std::back_inserter(files));
  return files;
}

inline Array array_of(const Bytes& pixels, Size size) {
  return {.data = pixels.data(),
          .size = size,
          .row_stride = std::ptrdiff_t{3} * size.width,
          .column_stride = 3,
          .channel_stride = 1};
}

inline int differences(const Picture& a, const Picture& b, const Window& window) {
  int count = 0;
  for (int y = window.rows.begin; y < window.rows.end; ++y) {
    for (int x = window.columns.begin; x < window.columns.end; ++x) {
      count += ((*a.at(y, x) ^ *b.at(y, x)) & 0xFFFFFF) != 0 ? 1 : 0;
    }
  }
  return count;
}

struct Shelf {
  Sample add(const Bytes& bytes) {
    const auto path = folder.path / (std::to_string(count) + ".jpg");
    std::ofstream(path, std::ios::binary) << std::string(bytes.begin(), bytes.end());
    return {.source = path, .index = count++};
  }

  TempFolder folder;
  std::int64_t count = 0;
};

inline std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  return {new std::byte[bytes], std::default_delete<std::byte[]>()};
}

inline Bytes bytes_in(const Rendered& batch) {
  const Plan plan{.output = batch.form, .size = batch.size};
  const auto* first = reinterpret_cast<const std::uint8_t*>(batch.memory.get());
  return {first, first + (batch.count * plan.bytes())};
}

inline Bytes render(std::vector<Sample> samples, const Options& options, std::uint64_t seed = 0) {
  Pipeline pipeline(options, 3, seed, allocate);
  pipeline.submit(std::move(samples));
  return bytes_in(pipeline.take());
}
