#pragma once

// Small models, batches and a sandbox fixture for the tests that use LibTorch.

#include <autotrainer/autotrainer.h>
#include <torch/torch.h>

#include <csignal>

#include "speed/process_settings.h"

// LibTorch's logging has a macro of the same name.
#undef CHECK
#include "catch.h"
#include "support.h"

/// Gives each test a cache of its own, and puts the process's settings back after it.
struct Sandbox {
  Sandbox() { torch::manual_seed(0); }
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;
  ~Sandbox() {
    autotrainer::apply_backend(backend);
    autotrainer::set_prepared_precision(autotrainer::Precision::fp32);
  }

  autotrainer::Settings backend = autotrainer::current_backend();
  TempFolder cache;
  ScopedVariable cache_variable{"AUTOTRAINER_CACHE_DIR", cache.path};
  ScopedVariable quiet{"AUTOTRAINER_LOG_LEVEL", "off"};
};

inline torch::nn::Sequential conv_net(double dropout = 0) {
  namespace nn = torch::nn;
  torch::manual_seed(0);
  return nn::Sequential(nn::Conv2d(nn::Conv2dOptions(3, 8, 3).bias(false)), nn::BatchNorm2d(8),
                        nn::Tanh(), nn::Flatten(), nn::Dropout(dropout), nn::Linear(8 * 4 * 4, 5));
}

inline autotrainer::Batch images(std::int64_t count) {
  return {.data = torch::randn({count, 3, 6, 6}), .target = torch::randint(5, {count})};
}

/// The largest difference between two models' parameters and buffers.
inline double distance(const autotrainer::Model& a, const autotrainer::Model& b) {
  const auto first = a.state();
  const auto second = b.state();
  auto largest = torch::zeros({});
  for (std::size_t i = 0; i < first.size(); ++i) {
    largest = largest.maximum((first[i].cpu() - second[i].cpu()).abs().max());  // Keeps a NaN.
  }
  return largest.item<double>();
}

/// A small task whose model signals its own process in one training pass.
struct Stoppable {
  explicit Stoppable(int seed = 0) {
    namespace nn = torch::nn;
    torch::manual_seed(seed);
    net = nn::Sequential(nn::Linear(4, 16), nn::BatchNorm1d(16), nn::ReLU(), nn::Dropout(0.2),
                         nn::Linear(16, 3));
  }

  autotrainer::Model model() {
    return {net.ptr(), [this](const at::Tensor& input) {
              if (net->is_training() && ++passes == signal_at) {
                std::raise(signal);
              }
              return net->forward(input);
            }};
  }

  at::Tensor inputs = torch::arange(640.0).square().sin().view({160, 4});
  at::Tensor targets = inputs.slice(1, 0, 3).argmax(1);
  autotrainer::TensorLoader training{
      inputs.slice(0, 0, 120), targets.slice(0, 0, 120), {.batch_size = 12, .shuffle = true}};
  autotrainer::TensorLoader validation{
      inputs.slice(0, 120), targets.slice(0, 120), {.batch_size = 64}};
  torch::nn::Sequential net;
  int passes = 0;
  int signal_at = 0;
  int signal = SIGUSR1;
};
