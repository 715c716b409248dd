// Tests the C++ tensor loader, which must yield the same batches as LibTorch's own loader.

#include "fixtures.h"

using namespace autotrainer;

TEST_CASE_METHOD(Sandbox, "the tensor loader yields the batches of LibTorch's shuffled loader") {
  namespace data = torch::data;
  const bool drop_last = GENERATE(false, true);
  const auto inputs = torch::randn({3, 23}).t();
  auto stock = data::make_data_loader(
      data::datasets::TensorDataset(inputs).map(data::transforms::Stack<data::TensorExample>()),
      data::DataLoaderOptions(5).drop_last(drop_last));
  const TensorLoader ours(inputs, {}, {.batch_size = 5, .shuffle = true, .drop_last = drop_last});
  const auto two_epochs = [](auto& loader) {
    torch::manual_seed(3);
    std::vector<torch::Tensor> batches;
    for (int epoch = 0; epoch < 2; ++epoch) {
      for (auto& batch : loader) {
        batches.push_back(batch.data);
      }
    }
    return batches;
  };
  const auto expected = two_epochs(*stock);
  const auto actual = two_epochs(ours);
  CHECK(std::ssize(actual) == 2 * ours.size());
  CHECK(std::ranges::equal(actual, expected, [](auto& a, auto& b) { return a.equal(b); }));
}

TEST_CASE_METHOD(Sandbox, "batches arrive on the loader's device, with their targets") {
  const auto [inputs, targets] = images(7);
  const TensorLoader loader(inputs, targets, {.batch_size = 4});
  CHECK((++loader.begin())->target.equal(targets.slice(0, 4)));
  CHECK(loader.with({.batch_size = 4, .device = torch::kMeta}).begin()->target.is_meta());
}

TEST_CASE("a tensor loader sees its tensors as they are at each batch") {
  auto inputs = torch::arange(4.0);
  auto targets = torch::zeros(4);
  const TensorLoader loader(inputs, targets, {.batch_size = 2});
  auto epoch = loader.begin();
  targets.set_data(torch::ones(4));
  CHECK((++epoch)->target.equal(torch::ones(2)));
  inputs.set_data(torch::arange(6.0));
  CHECK_THROWS_WITH(loader.begin(), has("6 and 4 rows"));
  targets.set_data(torch::ones(6));
  CHECK(loader.size() == 3);
}

TEST_CASE("a tensor loader refuses what it cannot batch") {
  CHECK_THROWS_WITH(TensorLoader(torch::ones(3), torch::ones(4), {}), has("3 and 4 rows"));
  CHECK_THROWS_WITH(TensorLoader(torch::ones(3), {}, {.batch_size = 0}), has("batch_size is 0"));
  CHECK_THROWS_AS(Gather({torch::ones(3)})({3}), std::out_of_range);
}
