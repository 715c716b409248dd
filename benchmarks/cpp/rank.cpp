// One rank of a contestant in distributed.py; the twin of rank.py. Usage: rank MODEL ddp|fsdp

#include <autotrainer/autotrainer.h>
#include <sys/resource.h>
#include <torch/torch.h>

#include <chrono>
#include <cstdio>
#include <iostream>
#include <string_view>

namespace {

namespace nn = torch::nn;

std::pair<nn::Sequential, torch::Tensor> mlp(int width, int depth, int batch) {
  nn::Sequential net(nn::Linear(64, width), nn::ReLU());
  for (int layer = 0; layer < depth; ++layer) {
    net->extend(*nn::Sequential(nn::Linear(width, width), nn::ReLU()));
  }
  net->push_back(nn::Linear(width, 10));
  return {net, torch::randn({batch, 64})};
}

std::pair<nn::Sequential, torch::Tensor> cnn() {
  nn::Sequential net;
  for (const auto& [in, out] : {std::pair(3, 32), {32, 64}, {64, 128}}) {
    net->extend(*nn::Sequential(nn::Conv2d(nn::Conv2dOptions(in, out, 3).stride(2)),
                                nn::BatchNorm2d(out), nn::ReLU()));
  }
  net->extend(*nn::Sequential(nn::Flatten(), nn::Linear(128 * 3 * 3, 10)));
  return {net, torch::randn({32, 3, 32, 32})};
}

std::pair<nn::Sequential, torch::Tensor> workload(std::string_view name) {
  if (name == "cnn") {
    return cnn();
  }
  if (name == "large") {
    return mlp(2048, 48, 8);
  }
  return name == "wide_mlp" ? mlp(1024, 4, 64) : mlp(256, 1, 64);
}

/// As rank 0 reads it; 0 at the end of its input.
int steps_asked_for() {
  int steps = 0;
  if (autotrainer::is_main()) {
    std::cin >> steps;
  }
  const auto shared = torch::tensor(steps);
  autotrainer::Group::world().all_reduce(shared);
  return shared.item<int>();
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 3, "usage: rank MODEL ddp|fsdp");
  torch::manual_seed(0);
  auto [net, inputs] = workload(argv[1]);
  auto targets = torch::randint(10, {inputs.size(0)});
  torch::optim::AdamW adamw(net->parameters(), 1e-3);
  const bool fsdp = std::string_view(argv[2]) == "fsdp";
  auto [model, optimizer] =
      autotrainer::prepare(net, autotrainer::Batch{.data = inputs, .target = targets}, adamw,
                           {.optimize = false, .fsdp = fsdp, .verbose = false});
  inputs = inputs.to(model.device());
  targets = targets.to(model.device());
  while (const int steps = steps_asked_for()) {
    const auto began = std::chrono::steady_clock::now();
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      nn::functional::cross_entropy(model(inputs), targets).backward();
      optimizer.step();
    }
    if (model.device().is_cuda()) {
      torch::cuda::synchronize(model.device().index());
    }
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    const auto peak = autotrainer::Group::world().all_gather(torch::tensor(usage.ru_maxrss)).max();
    if (autotrainer::is_main()) {
      std::printf("result %g %g\n", took.count() / steps, peak.item<double>() / 1024);
      std::fflush(stdout);
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
