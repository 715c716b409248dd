// Tests the decoding of image files, whole and in part, and the refusal of bad ones.

#include "files.h"
#include "image/image_job.h"

namespace {

constexpr Size kSize{.height = 61, .width = 83};

Picture decode_window(const Sample& file, const Window& window, Scratch& scratch) {
  return decode(read_file(std::get<std::filesystem::path>(file.source), scratch), window, scratch);
}

Span span_within(int length, std::mt19937& random) {
  const int begin = static_cast<int>(random() % length);
  return {.begin = begin, .end = begin + 1 + static_cast<int>(random() % (length - begin))};
}

}  // namespace

TEST_CASE("a window of a file has the pixels of the whole, and little more is decoded") {
  std::mt19937 random(GENERATE(1, 2));
  Shelf shelf;
  for (const auto& bytes : files_of_every_kind(kSize)) {
    const auto file = shelf.add(bytes);
    Scratch scratch;
    const auto whole = decode_window(
        file, {.rows = {.end = kSize.height}, .columns = {.end = kSize.width}}, scratch);
    for (int i = 0; i < 40; ++i) {
      const Window window{.rows = span_within(kSize.height, random),
                          .columns = span_within(kSize.width, random)};
      Scratch exact;
      const auto part = decode_window(file, window, exact);
      CAPTURE(file.index, window.rows.begin, window.columns.begin, window.columns.end);
      REQUIRE(differences(part, whole, window) == 0);
      REQUIRE(part.window.rows.length() <= window.rows.length() + 5);
    }
  }
}

TEST_CASE("a truncated file is refused with its path, however little of it the crop needs") {
  const Options top_rows{.transforms = {CenterCrop{{.height = 1, .width = 1}}}, .threads = 2};
  Shelf shelf;
  for (const auto& bytes : files_of_every_kind(kSize)) {
    for (std::size_t length = 0; length < bytes.size() * 9 / 10; length += 1 + (length / 2)) {
      const auto file = shelf.add({bytes.begin(), bytes.begin() + static_cast<long>(length)});
      REQUIRE_THROWS_WITH(render({file}, top_rows),
                          has(std::get<std::filesystem::path>(file.source).string()));
    }
  }
}

TEST_CASE("a damaged file gives an image or an error that names it") {
  std::mt19937 random(GENERATE(1, 2, 3));
  const Options options{.transforms = {RandomResizedCrop{.size = {.height = 9, .width = 9}}},
                        .threads = 2,
                        .pixel_limit = 1 << 20};
  Shelf shelf;
  int refused = 0;
  for (const auto& sound : files_of_every_kind({.height = 33, .width = 40})) {
    for (int i = 0; i < 40; ++i) {
      auto bytes = sound;
      const auto reach = i % 2 == 0 ? std::min<std::size_t>(bytes.size(), 250) : bytes.size();
      for (int hit = 0; hit <= i % 5; ++hit) {
        bytes[random() % reach] = random();
      }
      const auto file = shelf.add(bytes);
      try {
        const auto images = render({file, file}, options, random());
        REQUIRE(images.size() == sizeof(float) * 2 * 3 * 81);
      } catch (const std::runtime_error& error) {
        REQUIRE_THAT(error.what(), has("/" + std::to_string(file.index) + ".jpg: "));
        ++refused;
      }
    }
  }
  CHECK((refused > 0 && refused < shelf.count));
}

TEST_CASE("a file whose decoding is put off does decode") {
  std::mt19937 random(GENERATE(1, 2));
  const Size size{.height = 33, .width = 40};
  int accepted = 0;
  int refused = 0;
  for (const auto& sound : files_of_every_kind(size)) {
    for (int i = 0; i < 60; ++i) {
      auto bytes = sound;
      bytes.resize(i % 10 == 9 ? random() % bytes.size() : bytes.size());
      for (int hit = 0; hit < i % 3 && !bytes.empty(); ++hit) {
        bytes[random() % bytes.size()] = hit == 1 ? 0xFF : random();
      }
      try {
        const IntactFile file(bytes, size, {});
        ++accepted;
      } catch (const Undecodable&) {
        REQUIRE(bytes != sound);
        ++refused;
        continue;
      }
      Scratch scratch;
      REQUIRE_NOTHROW(decode(bytes, whole(size), scratch));
    }
  }
  CHECK((accepted > 100 && refused > 100));
  CHECK((is_surely_intact(jpeg_of(size)) && is_surely_intact(png_of(size, false))));
}

TEST_CASE("an image past the pixel limit is refused, and no other decoder is asked") {
  Shelf shelf;
  const Options options{.pixel_limit = 5000, .decoder = [](auto&) { return Decoded{}; }};
  for (const auto& bytes : {jpeg_of(kSize), png_of(kSize, false)}) {
    CHECK_THROWS_WITH(render({shelf.add(bytes)}, options),
                      has(".jpg: it has 83x61 pixels, and the limit is 5000"));
  }
  const auto sliver = shelf.add(png_of({.height = 1, .width = 400}, false));
  CHECK_THROWS_WITH(render({sliver}, {.transforms = {Resize{.shorter = 2000}}}),
                    has("resizing would give it 800000x2000 pixels"));
}

TEST_CASE("other formats go to the program's decoder") {
  Shelf shelf;
  const auto other = shelf.add({'B', 'M'});
  const auto pixels = noise(kSize, 3, 7);
  Options options{.transforms = {RandomResizedCrop{.size = {.height = 8, .width = 8}}},
                  .threads = 2};
  CHECK_THROWS_WITH(render({other}, options), has("neither a JPEG nor a PNG"));
  CHECK_THROWS_WITH(render({{.source = shelf.folder.path}}, options), has("no regular file"));
  CHECK_THROWS_WITH(render({{.source = "absent.png"}}, options), has("absent.png: No such file"));
  options.decoder = [&](auto&) { return Decoded{.size = kSize, .rgb = pixels}; };
  auto same = shelf.add(png_of(kSize, false, 7));
  same.index = other.index;
  CHECK(render({other}, options) == render({same}, options));
  options.decoder = [](auto&) { return Decoded{.size = kSize}; };
  CHECK_THROWS_WITH(render({other}, options), has("the decoder gave 0 bytes"));
}
