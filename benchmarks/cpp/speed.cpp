// A C++ contestant in speed.py. Usage: speed WORKLOAD stock|autotrainer

#include <autotrainer/autotrainer.h>

#include <chrono>
#include <iostream>

#include "models.h"

namespace {

struct Rows : torch::data::Dataset<Rows> {
  explicit Rows(const models::Workload& job) : inputs(job.inputs), targets(job.targets) {}

  torch::data::Example<> get(std::size_t index) override {
    const auto row = static_cast<std::int64_t>(index);
    return {inputs[row], targets[row]};
  }
  std::optional<std::size_t> size() const override { return targets.size(0); }

  torch::Tensor inputs;
  torch::Tensor targets;
};

torch::Device device() { return torch::cuda::is_available() ? torch::kCUDA : torch::kCPU; }

torch::Tensor loss_of(const torch::Tensor& output, const torch::Tensor& target) {
  return torch::nn::functional::cross_entropy(output.flatten(0, -2), target.flatten());
}

double seconds_since(std::chrono::steady_clock::time_point began) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

/// Answers each line of its input: with an epoch's seconds, or with the search's.
void serve(auto& model, auto& loader, auto& optimizer, double search_seconds) {
  for (std::string request; std::getline(std::cin, request);) {
    double seconds = search_seconds;
    if (request == R"(["epoch"])") {
      const auto began = std::chrono::steady_clock::now();
      torch::Tensor loss;
      for (auto& batch : loader) {
        optimizer.zero_grad();
        loss = loss_of(model->forward(batch.data.to(device())), batch.target.to(device()));
        loss.backward();
        optimizer.step();
      }
      TORCH_CHECK(loss.isfinite().item<bool>(), "The loss is not finite.");
      seconds = seconds_since(began);
    }
    std::cout << seconds << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 3, "usage: speed WORKLOAD stock|autotrainer");
  torch::manual_seed(0);
  auto job = models::workload(argv[1]);
  job.net->to(device());
  torch::optim::AdamW adamw(job.net->parameters(), 1e-3);
  if (std::string_view(argv[2]) == "stock") {
    const auto loader = torch::data::make_data_loader(
        Rows(job).map(torch::data::transforms::Stack<>()), job.batch_size);
    serve(job.net, *loader, adamw, 0);
    return 0;
  }
  const auto began = std::chrono::steady_clock::now();
  const autotrainer::TensorLoader batches(job.inputs, job.targets,
                                          {.batch_size = job.batch_size, .shuffle = true});
  auto [model, loader, optimizer] = autotrainer::prepare(job.net, batches, adamw,
                                                         {.loss = loss_of,
                                                          .autotune = true,
                                                          .cache = autotrainer::Cache::off,
                                                          .auto_launch = false,
                                                          .verbose = false});
  serve(model, loader, optimizer, seconds_since(began));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
