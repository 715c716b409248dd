// Tests the C++ image loader, alone and with `prepare` and `evaluate`.

#include <fstream>

#include "fixtures.h"

using namespace autotrainer;

namespace {

image::Options augmented() {
  return {
      .transforms = {image::RandomCrop{.size = {.height = 6, .width = 6}, .padding = {2, 2, 2, 2}},
                     image::RandomHorizontalFlip{}}};
}

std::vector<at::Tensor> inputs_of(const Loader& loader) {
  std::vector<at::Tensor> all;
  for (auto& batch : loader) {
    all.push_back(batch.data);
  }
  return all;
}

}  // namespace

TEST_CASE_METHOD(Sandbox, "images in memory come normalized, in the tensor loader's order") {
  const auto planes = torch::randint(256, {50, 3, 6, 6}, torch::kByte);
  const LoaderOptions options{.batch_size = 4, .shuffle = true};
  const ImageLoader ours(planes.permute({0, 2, 3, 1}), {}, {.mean = {0.5}, .std = {0.25}}, options);
  torch::manual_seed(1);
  const auto kept = torch::cat(inputs_of(ours));  // No later batch may have taken their memory.
  torch::manual_seed(1);
  const auto expected =
      torch::cat(inputs_of(TensorLoader((planes / 255 - 0.5) / 0.25, {}, options)));
  CHECK(kept.allclose(expected, 0, 1e-6));
}

TEST_CASE_METHOD(Sandbox, "random transforms follow torch's seed, and differ between epochs") {
  const ImageLoader loader(torch::randint(256, {9, 6, 6}, torch::kByte), {}, augmented(),
                           {.batch_size = 9});
  torch::manual_seed(1);
  const auto first = loader.begin()->data;
  CHECK_FALSE(loader.begin()->data.equal(first));
  torch::manual_seed(1);
  CHECK(loader.begin()->data.equal(first));
}

TEST_CASE_METHOD(Sandbox,
                 "colour transforms decide the channels, and erasing follows normalizing") {
  const auto pixels = torch::full({20, 12, 12, 3}, 100, torch::kByte);
  const image::Options options{
      .transforms = {image::ColorJitter{.brightness = image::Range{2, 2}}, image::Grayscale{},
                     image::ToTensor{.values = image::Values::levels},
                     image::Normalize{.mean = {50}, .std = {10}}, image::RandomErasing{.p = 1}}};
  const auto batch = ImageLoader(pixels, {}, options, {.batch_size = 20}).begin()->data;
  CHECK(batch.sizes() == at::IntArrayRef{20, 1, 12, 12});
  CHECK(((batch == 15) | (batch == 0)).all().item<bool>());
  CHECK(batch.flatten(1).amin(1).eq(0).all().item<bool>());
  CHECK(batch.flatten(1).amax(1).eq(15).all().item<bool>());
}

TEST_CASE_METHOD(Sandbox, "the shards of an image folder hold each file once, with its label") {
  const TempFolder root;
  for (int i = 0; i < 6; ++i) {
    const auto folder = root.path / std::to_string(i);
    std::filesystem::create_directories(folder);
    std::ofstream(folder / "pixel.ppm") << i;
  }
  const auto decoder = [](const std::filesystem::path& path) {
    std::uint8_t digit = 0;
    std::ifstream(path) >> digit;
    return image::Decoded{.size = {.height = 1, .width = 1}, .rgb = {digit, 0, 0}};
  };
  auto seen = torch::zeros(6);
  for (const int rank : {0, 1}) {
    const ImageLoader shard(
        image::scan(root.path), {.values = image::Values::levels, .decoder = decoder},
        {.batch_size = 2, .shuffle = true, .shard = {.rank = rank, .world = 2}});
    for (auto& [data, target] : shard) {
      CHECK((data.select(1, 0).flatten() - int{'0'}).equal(target.to(torch::kFloat)));
      seen.index_add_(0, target, torch::ones(target.size(0)));
    }
  }
  CHECK(seen.equal(torch::ones(6)));
}

TEST_CASE_METHOD(Sandbox, "prepare and evaluate take an image loader") {
  const auto pixels = torch::randint(256, {21, 6, 6, 3}, torch::kByte);
  const auto targets = torch::randint(5, {21}, torch::kLong);
  torch::nn::Sequential net(torch::nn::Flatten(), torch::nn::Linear(108, 5));
  torch::optim::SGD sgd(net->parameters(), 0.1);
  auto [model, loader, optimizer] =
      prepare(net, ImageLoader(pixels, targets, augmented(), {.batch_size = 8}), sgd,
              {.autotune = true, .budget = 2, .verbose = false});
  CHECK(inputs_of(loader).size() == 3);
  const TensorLoader floats(pixels.permute({0, 3, 1, 2}) / 255, targets, {.batch_size = 8});
  CHECK(evaluate(model, ImageLoader(pixels, targets, {}, {.batch_size = 8})) ==
        Approx(evaluate(model, floats)));
}

TEST_CASE("an image loader refuses what is no image") {
  CHECK_THROWS_WITH(ImageLoader(torch::ones({2, 4, 4}), {}, {}, {}), has("must be bytes"));
  const auto planes = torch::ones({2, 3, 4, 4}, torch::kByte);
  CHECK_THROWS_WITH(ImageLoader(planes, {}, {}, {}), has("with the channel last"));
  CHECK_THROWS_WITH(ImageLoader(planes.select(1, 0), torch::ones(3), {}, {}),
                    has("2 images and 3 targets"));
}

TEST_CASE_METHOD(Sandbox, "a run's identity leaves out pixels that are drawn at random") {
  const auto pixels = torch::randint(256, {16, 6, 6, 3}, torch::kByte);
  const auto targets = torch::arange(16) % 5;
  const auto card = cache.path / "card.json";
  fit(conv_net(), ImageLoader(pixels, targets, augmented(), {.batch_size = 8}),
      ImageLoader(pixels, targets, {}, {.batch_size = 8}),
      {.search = {.trials = 1}, .epochs = 1, .card = card});
  const auto identity = read_card(card).identity;
  CHECK_THAT(identity.at("training data set"), has("values that vary"));
  CHECK_THAT(identity.at("validation data set"), !has("values that vary"));
}
