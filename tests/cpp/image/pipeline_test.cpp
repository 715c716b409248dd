// Tests the native image pipeline, whose output must not depend on threads.

#include <atomic>

#include "autotrainer/image/folder.h"
#include "files.h"

namespace {

Sample in_memory(const Bytes& pixels, Size size, std::int64_t index = 0) {
  return {.source = array_of(pixels, size), .index = index};
}

Transform any_transform(std::mt19937& random) {
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  const Size size{.height = 1 + below(70), .width = 1 + below(70)};
  const auto filter = static_cast<Filter>(below(4));
  const std::array<Transform, 7> all = {
      Resize{.size = size, .filter = filter},
      Resize{.shorter = size.height, .filter = filter},
      CenterCrop{size},
      RandomCrop{.size = size,
                 .padding = {below(40), below(3), below(40), below(90)},
                 .pad_if_needed = true,
                 .fill = {1, 2, 3},
                 .padding_mode = static_cast<Padding>(below(4))},
      RandomResizedCrop{.size = size, .filter = filter},
      RandomHorizontalFlip{},
      RandomVerticalFlip{}};
  return all.at(random() % all.size());
}

}  // namespace

TEST_CASE("an epoch depends on the seed, and not on the number of threads") {
  Shelf shelf;
  std::vector<Sample> files;
  for (const auto& bytes : files_of_every_kind({.height = 50, .width = 70})) {
    files.push_back(shelf.add(bytes));
  }
  const auto epoch = [&](int threads, std::uint64_t seed) {
    const Options options{.transforms = {RandomResizedCrop{.size = {.height = 19, .width = 23}},
                                         RandomHorizontalFlip{}},
                          .threads = threads};
    Pipeline pipeline(options, 3, seed, allocate);
    std::vector<Bytes> batches;
    for (int submitted = 0; batches.size() < 12;) {
      for (; pipeline.has_room(); ++submitted) {
        pipeline.submit({files.begin() + (submitted % 10), files.end()});
      }
      batches.push_back(bytes_in(pipeline.take()));
    }
    return batches;
  };
  const auto alone = epoch(0, 1);
  CHECK(epoch(GENERATE(1, 3, 8), 1) == alone);
  CHECK(epoch(0, 2) != alone);
  CHECK(alone[0] != alone[10]);  // The same files, later in the epoch.
}

TEST_CASE("the queue is bounded, and goes on after a batch that failed") {
  const Size size{.height = 4, .width = 4};
  const auto pixels = noise(size, 3, 0);
  const std::vector batch(40, in_memory(pixels, size));
  std::atomic<int> batches_made = 0;
  Pipeline pipeline({.threads = 4}, 3, 0, [&](std::size_t bytes) {
    ++batches_made;
    return allocate(bytes);
  });
  auto mixed = batch;
  mixed.push_back(in_memory(pixels, {.height = 2, .width = 4}, 9));
  pipeline.submit(mixed);
  pipeline.submit(batch);
  CHECK_FALSE(pipeline.has_room());
  CHECK_THROWS_WITH(pipeline.submit(batch), has("full"));
  CHECK_THROWS_WITH(pipeline.take(), has("image 9") && has("End the transforms with a crop"));
  CHECK(pipeline.take().count == 40);
  CHECK(batches_made == 2);
  CHECK_THROWS_WITH(pipeline.take(), has("No batch is queued"));
}

TEST_CASE("any chain of transforms gives what its steps give one by one") {
  std::mt19937 random(GENERATE(1, 2, 3));
  for (int round = 0; round < 150; ++round) {
    const Size size{.height = 1 + static_cast<int>(random() % 60),
                    .width = 1 + static_cast<int>(random() % 60)};
    const auto pixels = noise(size, 3, round);
    std::vector<Transform> chain(1 + (random() % 4));
    std::ranges::generate(chain, [&] { return any_transform(random); });
    SeededDice dice(round);
    Planner planner(size, {}, kPixelLimit);
    planner.end_fixed_part();  // Otherwise the geometry would be cut at its first random step.
    planner.add(chain, dice);
    const auto plan = std::move(planner).finish();
    const auto& geometry = std::get<Geometry>(plan.operations.front().what);

    Scratch scratch;
    const Rendering cut_down(geometry);
    const auto source = std::get<Array>(in_memory(pixels, size).source);
    const auto ours = cut_down.apply(decode(source, cut_down.needed(), scratch), scratch);
    auto plain = decode(source, whole(size), scratch);
    for (auto stage : geometry.stages) {
      const auto [height, width] = std::exchange(stage.resized, {});
      plain = Rendering({.stages = {stage}, .fills = geometry.fills}).apply(plain, scratch);
      if (height > 0) {
        plain =
            resample(plain, {stage.mapped().height, height, {.end = height}, stage.filter},
                     {stage.mapped().width, width, {.end = width}, stage.filter}, false, scratch);
      }
    }
    REQUIRE(differences(ours, plain, whole(cut_down.size())) == 0);
  }
}

TEST_CASE("options that can make no image are refused") {
  const auto refusal = [](const Options& options, const char* part) {
    CHECK_THROWS_WITH(validate(options, 3), has(part));
  };
  refusal({.transforms = {CenterCrop{}}}, "CenterCrop needs a height");
  refusal({.transforms = {Resize{}}}, "Resize needs");
  refusal({.transforms = {RandomHorizontalFlip{2}}}, "from 0 to 1");
  refusal({.transforms = {ColorJitter{.hue = Range{-1, 1}}}}, "hue is no range within -0.5 to 0.5");
  refusal({.transforms = {RandAugment{.magnitude = 31}}}, "magnitude is 31");
  refusal({.transforms = {RandomErasing{.random_value = true}}}, "Put ToTensor first");
  refusal({.transforms = {RandomApply{.transforms = {Grayscale{}}}}}, "changes the channels");
  refusal({.transforms = {Grayscale{}}, .mean = {0, 0, 1}}, "3 values for images of 1 channel");
  refusal({.mean = {0, 0}}, "2 values for images of 3 channels");
  refusal({.std = {0}}, "std is 0");
  refusal({.values = Values::bytes, .mean = {1}}, "Bytes cannot be normalized");
}

TEST_CASE("a folder's classes and files come sorted") {
  const TempFolder root;
  CHECK_THROWS_WITH(scan(root.path), has("no class folders"));
  for (const auto* name : {"dog/b.JPG", "dog/a/z.png", "dog/notes.txt", "cat/1.webp"}) {
    std::filesystem::create_directories((root.path / name).parent_path());
    std::ofstream(root.path / name) << "";
  }
  const auto folder = scan(root.path);
  CHECK(folder.classes == std::vector<std::string>{"cat", "dog"});
  CHECK(folder.files ==
        std::vector{root.path / "cat/1.webp", root.path / "dog/b.JPG", root.path / "dog/a/z.png"});
  CHECK(folder.labels == std::vector<std::int64_t>{0, 1, 1});
}
