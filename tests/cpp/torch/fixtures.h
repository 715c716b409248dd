#pragma once

#include <autotrainer/autotrainer.h>
#include <torch/torch.h>

#include "autotrainer/device/backend.h"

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
