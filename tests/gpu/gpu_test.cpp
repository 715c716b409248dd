#include "autotrainer/base/environment.h"
#include "device/graph.h"
#include "torch/fixtures.h"

using namespace autotrainer;

namespace {

struct OnGpu : Sandbox {
  OnGpu() {
    constexpr int kSkipped = 77;  // Catch2 2 cannot skip, but CTest can.
    if (!torch::cuda::is_available() &&
        Environment::current().text("AUTOTRAINER_REQUIRE_GPU") != "1") {
      std::_Exit(kSkipped);
    }
    REQUIRE(torch::cuda::is_available());
    at::globalContext().setAllowTF32CuDNN(false);
  }
};

}  // namespace

TEST_CASE_METHOD(OnGpu, "NVML and torch see the same GPUs", "[gpu]") {
  CHECK(detect().gpus.size() == static_cast<std::size_t>(torch::cuda::device_count()));
  CHECK_FALSE(any_failure(doctor()));
}

TEST_CASE_METHOD(OnGpu, "batches that are copied ahead arrive whole and in order", "[gpu]") {
  const auto inputs = torch::randn({1000, 4096});
  std::vector<torch::Tensor> seen;
  for (auto& batch : TensorLoader(inputs, {}, {.batch_size = 64, .device = torch::kCUDA})) {
    seen.push_back(batch.data * 2);
  }
  CHECK(torch::cat(seen).is_cuda());
  CHECK(torch::cat(seen).cpu().equal(inputs * 2));
}

TEST_CASE_METHOD(OnGpu, "the step as a CUDA graph follows a schedule and a short batch", "[gpu]") {
  REQUIRE(cuda_graph_obstacle().empty());
  const auto run = [&](bool graphed) {
    auto net = conv_net();
    net->to(torch::kCUDA);
    torch::optim::AdamW optimizer(net->parameters(), 1e-2);
    torch::optim::StepLR schedule(optimizer, 2, 0.5);
    auto config = backend;
    config.fused_optimizer = config.cuda_graph = graphed;
    int passes = 0;
    const Model counted(net.ptr(), [&](const at::Tensor& x) {
      ++passes;
      return net->forward(x);
    });
    const Tuned tuned(counted, {}, optimizer, {.config = config});
    for (int step = 0; step < 12; ++step) {
      tuned.step(images(step == 7 ? 3 : 8));
      schedule.step();
    }
    CHECK(passes == (graphed ? 5 : 12));  // Three to warm up, the capture and the short batch.
    return net;
  };
  CHECK(distance(run(true), run(false)) < 1e-3);
}

TEST_CASE_METHOD(OnGpu, "a step that waits for the GPU is never captured", "[gpu]") {
  const auto run = [&](bool graphed) {
    auto net = conv_net(0.2);
    net->to(torch::kCUDA);
    torch::optim::SGD optimizer(net->parameters(), 1e-2);
    auto config = backend;
    config.fused_optimizer = config.cuda_graph = graphed;
    int passes = 0;
    const Model waiting(net.ptr(), [&](const at::Tensor& x) {
      ++passes;
      const auto output = net->forward(x);
      return output + output.masked_select(output > 0).mean();
    });
    const Tuned tuned(waiting, {}, optimizer, {.config = config});
    for (int step = 0; step < 8; ++step) {
      tuned.step(images(8));
    }
    CHECK(passes == 8);
    return net;
  };
  CHECK(distance(run(true), run(false)) < 1e-4);
}

TEST_CASE_METHOD(OnGpu, "a search on the GPU leaves the weights, and no candidate breaks",
                 "[gpu]") {
  const auto net = conv_net(0.2);
  torch::optim::AdamW optimizer(net->parameters());
  const auto tuned = autotune(net, images(64), optimizer, {.budget = 30});
  CHECK(distance(net, conv_net()) == 0);
  CHECK_THAT(tuned.report().to_text(), has("CUDA graph") && !has("mismatch"));
  for (const auto& trial : tuned.report().trials) {
    CHECK(trial.status != Status::failed);
  }
  CHECK(tuned.step(images(64)).isfinite().item<bool>());
}
