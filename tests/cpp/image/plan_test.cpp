// Tests plans of any transforms, the instruction sets that carry them out, and the cache of images.

#include <hwy/targets.h>
#include <sys/resource.h>

#include <csignal>
#include <thread>

#include "files.h"
#include "image/image_job.h"

namespace {

Transform any_step(std::mt19937& random, int depth = 0) {
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  const Size size{.height = 1 + below(40), .width = 1 + below(40)};
  const Sampling sampling{.filter = static_cast<Filter>(below(3)),
                          .fill = below(2) == 0 ? std::optional(Colour{9, 9, 9}) : std::nullopt};
  const auto inner = [&] {
    return depth < 2 ? std::vector{any_step(random, depth + 1)} : std::vector<Transform>();
  };
  const double huge = below(9) == 0 ? 1e6 : 1;
  const std::vector<Transform> all = {
      RandomResizedCrop{.size = size, .filter = static_cast<Filter>(below(4))},
      Resize{.size = size, .filter = Filter::bicubic},
      CenterCrop{size},
      Pad{.padding = {below(9), 1, 0, below(50)},
          .fill = {3, 3, 3},
          .padding_mode = static_cast<Padding>(below(4))},
      RandomHorizontalFlip{},
      Affine{.matrix = {huge, 0, -3, 0.1 * below(2), -huge, 20 * huge}, .sampling = sampling},
      RandomRotation{.degrees = {-180, 180}, .expand = below(2) == 0, .sampling = sampling},
      RandomAffine{.degrees = {-9, 9},
                   .translate = Range{1, 1},
                   .scale = Range{1 / huge, huge},
                   .shear_x = Range{-90, 90},
                   .shear_y = Range{90, 90},
                   .sampling = sampling},
      RandomPerspective{.distortion_scale = 1, .p = 1, .sampling = sampling},
      Adjust{.kind = static_cast<Adjustment>(below(11)), .amount = 0.5},
      ColorJitter{.brightness = Range{0, huge},
                  .contrast = Range{0, 2 * huge},
                  .saturation = Range{0, 2},
                  .hue = Range{-0.5, 0.5}},
      Grayscale{.channels = 1 + (2 * below(2))},
      RandomGrayscale{.p = 0.5},
      GaussianBlur{.kernel_size = {.height = 1 + (2 * below(6)), .width = 1 + (2 * below(6))}},
      RandAugment{.magnitude = below(31), .sampling = sampling},
      TrivialAugmentWide{.sampling = sampling},
      AutoAugment{.policy = below(2) == 0 ? cifar10_policy() : svhn_policy(), .sampling = sampling},
      ToTensor{.values = static_cast<Values>(below(3))},
      ToImage{},
      Normalize{.mean = {0.5}, .std = {0.1 / huge}},
      RandomErasing{.p = 1, .scale = {0, 1}, .value = {7}, .random_value = below(2) == 0},
      RandomApply{.transforms = inner()},
      RandomChoice{.choices = {inner(), inner()}, .weights = {1, 2}},
      RandomOrder{.parts = {inner(), inner()}}};
  return all.at(random() % all.size());
}

/// Returns a plan of the first few random steps that suit the image.
Plan any_plan(std::mt19937& random, Size size, Form form) {
  Planner planner(size, form, 1 << 16);
  SeededDice dice(random());
  for (int count = 0; count < 5;) {
    const auto step = any_step(random);
    try {
      validate(step);
      form_after(step, planner.form());
      auto tried = planner;
      tried.add({&step, 1}, dice);
      planner = tried;
      ++count;
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next step may suit it.
    }
  }
  return std::move(planner).finish();
}

std::vector<std::byte> output_of(const Plan& plan, const Source& source) {
  Scratch scratch;
  std::vector<std::byte> out(plan.bytes());
  execute(plan, source, scratch, out.data());
  return out;
}

struct CachedFiles {
  static constexpr Size kSize{.height = 40, .width = 50};

  /// Returns whether every file comes out through the cache as it does without it.
  bool are_right(const SampleCache& cache, int seed) const {
    bool are_same = true;
    for (const auto& file : files) {
      SeededDice dice(seed++);
      Planner planner(kSize, {}, kPixelLimit);
      planner.add(transforms, dice);
      const auto plan = std::move(planner).finish();
      const Source plain{.pixels = Content(file), .size = kSize};
      auto cached = plain;
      cached.cache = &cache;
      cached.key = hash_of(std::as_bytes(std::span(file)));
      are_same = output_of(plan, cached) == output_of(plan, plain) && are_same;
    }
    return are_same;
  }

  TempFolder folder;
  std::filesystem::path path = folder.path / "cache";
  std::vector<Bytes> files = files_of_every_kind(kSize);
  std::vector<Transform> transforms = {Resize{.shorter = 30},
                                       RandomResizedCrop{.size = {.height = 9, .width = 9}}};
};

}  // namespace

TEST_CASE("any plan gives the same bits with every instruction set") {
  std::mt19937 random(GENERATE(1, 2));
  for (int round = 0; round < 150; ++round) {
    const Size size{.height = 1 + static_cast<int>(random() % 45),
                    .width = 1 + static_cast<int>(random() % 45)};
    const auto bytes = noise(size, 3, round);
    const std::vector<float> floats(bytes.begin(), bytes.end());
    const Form form{.kind = static_cast<Kind>(round % 3)};
    Source source{.pixels = array_of(bytes, size), .size = size};
    if (form.kind == Kind::floats) {
      source.pixels = floats.data();
    }
    const auto plan = any_plan(random, size, form);
    const auto expected = output_of(plan, source);
    for (const auto target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      const bool is_same = output_of(plan, source) == expected;
      hwy::SetSupportedTargetsForTest(0);
      CAPTURE(round, target);
      REQUIRE(is_same);
    }
  }
}

TEST_CASE("an image that goes from planes to pixels is cropped in each by its own geometry") {
  const Size size{.height = 40, .width = 40};
  const std::vector<float> white(3UL * 40 * 40, 1);
  const std::vector<Transform> steps = {CenterCrop{{.height = 30, .width = 30}}, ToImage{},
                                        Resize{.shorter = 4}};
  SeededDice dice(0);
  Planner planner(size, {.kind = Kind::floats}, kPixelLimit);
  planner.add(steps, dice);
  const auto plan = std::move(planner).finish();
  CHECK(output_of(plan, {.pixels = white.data(), .size = size}) ==
        std::vector(3UL * 4 * 4, std::byte{255}));
}

TEST_CASE("jobs give the same images on any number of threads, and keep their errors") {
  std::mt19937 random(1);
  const Size size{.height = 30, .width = 41};
  auto files = files_of_every_kind(size);
  files[3].resize(200);
  const auto plan = any_plan(random, size, {});
  const auto images = [&](int helpers) {
    std::vector<std::byte> out(files.size() * plan.bytes());
    std::vector<Job> jobs;
    jobs.reserve(files.size());
    for (const auto& file : files) {
      jobs.push_back({.plan = &plan,
                      .source = {.pixels = Content(file), .size = size},
                      .out = &out[jobs.size() * plan.bytes()]});
    }
    run(jobs, helpers);
    CHECK(std::ranges::count_if(jobs, [](auto& job) { return job.error != nullptr; }) == 1);
    return out;
  };
  CHECK(images(0) == images(4));
}

TEST_CASE_METHOD(CachedFiles, "threads share a cache, which a later run finds filled") {
  {
    const SampleCache cache(path, 1 << 20);
    std::array<bool, 3> results{};
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (int i = 0; i < 3; ++i) {
      threads.emplace_back([&, i] { results[i] = are_right(cache, i); });
    }
    threads.clear();
    CHECK(results == std::array{true, true, true});
  }
  const SampleCache later(path, 1 << 21);
  CHECK(are_right(later, 7));
  CHECK(later.hits() == std::ssize(files));
  transforms[0] = Resize{.shorter = 30, .filter = Filter::bicubic};
  CHECK(are_right(later, 7));
  CHECK(later.hits() == std::ssize(files));
}

TEST_CASE_METHOD(CachedFiles, "a cache keeps to its size, and damage to it is harmless") {
  constexpr std::int64_t kLimit = 20'000;
  std::mt19937 random(1);
  const SampleCache cache(path, kLimit);
  REQUIRE((are_right(cache, 0) && are_right(cache, 1)));
  CHECK((cache.hits() > 0 && cache.hits() < std::ssize(files)));
  for (int round = 0; round < 60; ++round) {
    const auto length = std::filesystem::file_size(path);
    REQUIRE(length <= kLimit);
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    file.seekp(static_cast<long>(random() % (round % 2 == 0 ? length : 300)))
        .put(static_cast<char>(random()))
        .flush();
    if (round % 7 == 6) {
      std::filesystem::resize_file(path, 1 + (random() % length));
    }
    REQUIRE(are_right(cache, round));
    REQUIRE(are_right(SampleCache(path, kLimit), round));
  }
}

TEST_CASE_METHOD(CachedFiles, "a cache that cannot be written gives its room back") {
  const SampleCache cache(path, 1 << 20);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{.rlim_cur = 15'000, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const bool are_same = are_right(cache, 0) && are_right(cache, 1);
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  CHECK((are_same && cache.write_error() != 0));
  CHECK(std::filesystem::file_size(path) < 100);
  CHECK_THROWS_WITH(SampleCache(folder.path, 1), has("Cannot open the cache"));
}
