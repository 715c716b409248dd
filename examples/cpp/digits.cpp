// Trains on scikit-learn's digits with a stock LibTorch loop, then with the same loop tuned
// while it runs. export_digits.py writes the data.

#include <chrono>
#include <cstdio>

#include "digits_file.h"

namespace {

using Clock = std::chrono::steady_clock;

constexpr int kEpochs = 200;
constexpr int kBatchSize = 64;

struct Digits : torch::data::Dataset<Digits> {
  explicit Digits(const autotrainer::Batch& rows) : pixels(rows.data), labels(rows.target) {}

  torch::data::Example<> get(std::size_t index) override {
    const auto row = static_cast<std::int64_t>(index);
    return {pixels[row], labels[row]};
  }
  std::optional<std::size_t> size() const override { return labels.size(0); }

  torch::Tensor pixels;
  torch::Tensor labels;
};

torch::Device device() { return torch::cuda::is_available() ? torch::kCUDA : torch::kCPU; }

torch::nn::Sequential make_model() {
  using torch::nn::Linear, torch::nn::ReLU;
  torch::manual_seed(0);
  torch::nn::Sequential model(Linear(64, 256), ReLU(), Linear(256, 256), ReLU(), Linear(256, 10));
  model->to(device());
  return model;
}

/// The one loop, for LibTorch's objects and for the prepared ones.
std::string train(auto& model, auto& loader, auto& optimizer, const Digits& test,
                  Clock::time_point began) {
  torch::manual_seed(1);
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    for (auto& batch : loader) {
      optimizer.zero_grad();
      const auto output = model->forward(batch.data.to(device()));
      torch::nn::functional::cross_entropy(output, batch.target.to(device())).backward();
      optimizer.step();
    }
  }
  const torch::Tensor guesses = model->forward(test.pixels.to(device())).argmax(1).cpu();
  const auto accuracy = guesses.eq(test.labels).to(torch::kFloat).mean().item<double>();
  const std::chrono::duration<double> took = Clock::now() - began;
  return c10::str(kEpochs, " epochs in ", std::round(took.count() * 100) / 100,
                  " s, test accuracy ", std::round(accuracy * 1e4) / 1e4);
}

std::string train_stock(Digits data, const Digits& test) {
  const auto began = Clock::now();
  auto model = make_model();
  auto loader =
      torch::data::make_data_loader(data.map(torch::data::transforms::Stack<>()), kBatchSize);
  torch::optim::AdamW optimizer(model->parameters(), 1e-3);
  return train(model, *loader, optimizer, test, began);
}

std::string train_prepared(const Digits& data, const Digits& test) {
  const auto began = Clock::now();
  const auto net = make_model();
  const autotrainer::TensorLoader batches(data.pixels, data.labels,
                                          {.batch_size = kBatchSize, .shuffle = true});
  torch::optim::AdamW adamw(net->parameters(), 1e-3);

  // On one GPU, like the stock loop.
  auto [model, loader, optimizer] = autotrainer::prepare(
      net, batches, adamw, {.autotune = autotrainer::live, .auto_launch = false});

  return train(model, loader, optimizer, test, began);
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 2, "usage: digits FILE");
  const auto [data, test] = read_digits(argv[1]);
  const auto stock = train_stock(Digits(data), Digits(test));
  const auto prepared = train_prepared(Digits(data), Digits(test));
  std::printf("stock        %s\nautotrainer  %s\n", stock.c_str(), prepared.c_str());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
