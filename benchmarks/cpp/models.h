#pragma once

// The twins of the four models in workloads.py.

#include <torch/torch.h>

#include <array>
#include <string_view>

namespace models {

namespace nn = torch::nn;

inline constexpr int kVocabulary = 8192;

inline nn::Sequential normed_conv(int in, int out, int kernel, int stride = 1, int groups = 1) {
  const auto options = nn::Conv2dOptions(in, out, kernel).stride(stride).padding(kernel / 2);
  return nn::Sequential(nn::Conv2d(nn::Conv2dOptions(options).groups(groups).bias(false)),
                        nn::BatchNorm2d(out));
}

struct Residual : nn::Module {
  Residual(const nn::Sequential& main, const nn::Sequential& side)
      : path(register_module("path", main)), shortcut(register_module("shortcut", side)) {}

  torch::Tensor forward(const torch::Tensor& x) {
    return path->forward(x) + (shortcut->is_empty() ? x : shortcut->forward(x));
  }

  nn::Sequential path;
  nn::Sequential shortcut;
};

inline nn::Sequential chain(std::initializer_list<nn::Sequential> parts) {
  nn::Sequential whole;
  for (const auto& part : parts) {
    whole->extend(*part);
  }
  return whole;
}

inline nn::Sequential relu() { return nn::Sequential(nn::ReLU(nn::ReLUOptions(true))); }
inline nn::Sequential relu6() { return nn::Sequential(nn::ReLU6(nn::ReLU6Options(true))); }

inline nn::Sequential resnet18() {
  auto net = chain({normed_conv(3, 64, 7, 2), relu()});
  net->push_back(nn::MaxPool2d(nn::MaxPool2dOptions(3).stride(2).padding(1)));
  int in = 64;
  for (const int out : {64, 64, 128, 128, 256, 256, 512, 512}) {
    net->push_back(
        Residual(chain({normed_conv(in, out, 3, out / in), relu(), normed_conv(out, out, 3)}),
                 in == out ? nn::Sequential() : normed_conv(in, out, 1, 2)));
    net->extend(*relu());
    in = out;
  }
  return chain({net, nn::Sequential(nn::AdaptiveAvgPool2d(1), nn::Flatten(), nn::Linear(512, 10))});
}

inline nn::Sequential inverted_residual(int in, int out, int stride, int widening) {
  const int wide = in * widening;
  const auto path =
      chain({widening > 1 ? chain({normed_conv(in, wide, 1), relu6()}) : nn::Sequential(),
             normed_conv(wide, wide, 3, stride, wide), relu6(), normed_conv(wide, out, 1)});
  return in == out && stride == 1 ? nn::Sequential(Residual(path, nn::Sequential())) : path;
}

inline nn::Sequential mobilenet_v2() {
  // For each stage: its channels, its blocks and the first one's stride.
  constexpr std::array<std::array<int, 3>, 7> kStages = {
      {{16, 1, 1}, {24, 2, 2}, {32, 3, 2}, {64, 4, 2}, {96, 3, 1}, {160, 3, 2}, {320, 1, 1}}};
  auto net = chain({normed_conv(3, 32, 3, 2), relu6()});
  int in = 32;
  for (const auto& [out, blocks, stride] : kStages) {
    for (int block = 0; block < blocks; ++block) {
      net->extend(*inverted_residual(in, out, block == 0 ? stride : 1, out == 16 ? 1 : 6));
      in = out;
    }
  }
  return chain({net, normed_conv(320, 1280, 1), relu6(),
                nn::Sequential(nn::AdaptiveAvgPool2d(1), nn::Flatten(), nn::Dropout(0.2),
                               nn::Linear(1280, 10))});
}

struct Encoder : nn::Module {
  /// LibTorch's layers take the sequence first.
  torch::Tensor forward(const torch::Tensor& x) {
    return layers(x.transpose(0, 1)).transpose(0, 1);
  }

  nn::TransformerEncoder layers = register_module(
      "layers", nn::TransformerEncoder(nn::TransformerEncoderOptions(
                    nn::TransformerEncoderLayerOptions(256, 4).dim_feedforward(1024), 4)));
};

struct Workload {
  nn::Sequential net;
  torch::Tensor inputs;
  torch::Tensor targets;
  int batch_size;
};

inline Workload workload(std::string_view name) {
  const auto labelled = [](const nn::Sequential& net, at::IntArrayRef shape, int batch_size) {
    return Workload{.net = net,
                    .inputs = torch::randn(shape),
                    .targets = torch::randint(10, {shape[0]}),
                    .batch_size = batch_size};
  };
  if (name == "resnet18") {
    return labelled(resnet18(), {128, 3, 32, 32}, 32);
  }
  if (name == "mobilenet_v2") {
    return labelled(mobilenet_v2(), {96, 3, 96, 96}, 32);
  }
  if (name == "transformer") {
    return {.net = nn::Sequential(nn::Embedding(kVocabulary, 256), Encoder(),
                                  nn::Linear(256, kVocabulary)),
            .inputs = torch::randint(kVocabulary, {32, 128}),
            .targets = torch::randint(kVocabulary, {32, 128}),
            .batch_size = 16};
  }
  TORCH_CHECK(name == "mlp", "There is no workload ", name);
  return labelled(nn::Sequential(nn::Linear(64, 256), nn::ReLU(), nn::Linear(256, 256), nn::ReLU(),
                                 nn::Linear(256, 10)),
                  {8192, 64}, 64);
}

}  // namespace models
