#include <sstream>

#include "fixtures.h"
#include "train/graphed_step.h"
#include "train/host_trace.h"

using namespace autotrainer;
namespace optim = torch::optim;

namespace {

std::unique_ptr<optim::Optimizer> make_optimizer(int kind,
                                                 const std::vector<torch::Tensor>& weights) {
  switch (kind) {
    case 0:
      return std::make_unique<optim::AdamW>(weights, optim::AdamWOptions(1e-2).weight_decay(0.1));
    case 1:
      return std::make_unique<optim::Adam>(
          weights, optim::AdamOptions(1e-2).weight_decay(0.1).amsgrad(true));
    case 2:
      return std::make_unique<optim::SGD>(weights,
                                          optim::SGDOptions(0.05).momentum(0.9).nesterov(true));
    case 3:
      return std::make_unique<optim::SGD>(weights,
                                          optim::SGDOptions(0.05).momentum(0.5).dampening(0.3));
    default:
      return std::make_unique<optim::SGD>(weights, optim::SGDOptions(0.05).weight_decay(0.1));
  }
}

/// Stands in for the GPU: a replay runs the recorded work, and capturing runs nothing.
struct RecordedWork : Graph {
  explicit RecordedWork(int& replays) : replays(replays) {}
  void warm_up(const Work& work) override { work(); }
  bool waits_in(const Work& work) override {
    work();
    return waits;
  }
  void capture(const Work& work) override { recorded = work; }
  void replay() override {
    ++replays;
    recorded();
  }

  int& replays;
  Work recorded;
  bool waits = false;
};

}  // namespace

TEST_CASE_METHOD(Sandbox,
                 "fusing in mid-run, with channels_last, keeps the optimizer's own trainable") {
  const int kind = GENERATE(range(0, 5));
  const auto run = [&](const Settings& halfway) {
    auto net = conv_net();
    const auto plain = make_optimizer(kind, net->parameters());
    optim::StepLR schedule(*plain, 2, 0.5);
    Model model = net;
    Optimizer optimizer = *plain;
    for (int step = 0; step < 7; ++step) {
      if (step == 3) {
        model = model.with(halfway);
        optimizer = optimizer.with(halfway);
      }
      net->parameters().back().set_requires_grad(step >= 5);  // Its state starts late.
      train_step(model, {}, images(8), optimizer);
      schedule.step();
    }
    return net;
  };
  const auto expected = run({});
  CHECK(distance(run({.channels_last = true, .fused_optimizer = true}), expected) < 1e-5);
  CHECK(distance(conv_net(), expected) > 1e-3);
}

TEST_CASE_METHOD(Sandbox, "what a fused optimizer saves, a plain one resumes") {
  const auto run = [](bool fused) {
    const auto net = conv_net();
    optim::AdamW first(net->parameters(), 1e-2);
    train_step(net, {}, images(8), Optimizer(first).with({.fused_optimizer = fused}));
    std::stringstream file;
    torch::save(first, file);
    optim::AdamW second(net->parameters(), 1e-2);
    torch::load(second, file);
    train_step(net, {}, images(8), second);
    return net;
  };
  CHECK(distance(run(true), run(false)) < 1e-5);
}

TEST_CASE_METHOD(Sandbox, "state that another head left is refused as by the plain optimizer") {
  const auto [saved, classes] = GENERATE(table<int, int>({{10, 11}, {10, 1000}, {100, 10}}));
  const int kind = GENERATE(0, 1, 2);
  const torch::nn::Linear head(4, saved);
  const auto plain = make_optimizer(kind, head->parameters());
  const auto fused = Optimizer(*plain).with({.fused_optimizer = true});
  const auto step = [&](int count) {
    for (auto& parameter : head->parameters()) {
      auto sizes = parameter.sizes().vec();
      sizes[0] = count;
      parameter.set_data(torch::ones(sizes));
      parameter.mutable_grad() = torch::ones(sizes);
    }
    fused.step();
  };
  const auto before = uses_of("fused_optimizer").load();
  step(saved);
  CHECK_THROWS_WITH(step(classes), has("must match the size of tensor"));
  CHECK(uses_of("fused_optimizer") == before + 1);
}

TEST_CASE_METHOD(Sandbox, "accumulation with an enabled scaler equals the big batch") {
  const auto inputs = torch::randn({12, 4});
  const auto targets = torch::randn({12, 1});
  const auto run = [&](int parts, int steps, bool scaled) {
    torch::manual_seed(0);
    torch::nn::Linear net(4, 1);
    optim::SGD optimizer(net->parameters(), 0.5);
    GradScaler scaler({.enabled = scaled});
    Accumulator accumulator(optimizer, {.steps = steps, .scaler = &scaler, .max_grad_norm = 0.3});
    for (int i = 0; i < parts; ++i) {
      accumulator.backward(torch::mse_loss(net(inputs.chunk(parts)[i]), targets.chunk(parts)[i]) /
                           parts);
    }
    accumulator.finish();
    return net;
  };
  CHECK(distance(run(3, 3, true), run(1, 1, false)) < 1e-6);
  CHECK(distance(run(3, 5, true), run(1, 1, false)) < 1e-6);
  CHECK(distance(run(3, 1, true), run(1, 1, false)) > 1e-3);
}

TEST_CASE_METHOD(Sandbox, "a graphed step trains as plain steps do, whatever changes around it") {
  const int kind = GENERATE(0, 2);
  int replays = 0;
  int graphs = 0;
  const auto run = [&](bool graphed) {
    auto net = conv_net();
    const auto plain = make_optimizer(kind, net->parameters());
    optim::StepLR schedule(*plain, 2, 0.8);
    GraphedStep step(net, {}, Optimizer(*plain).with({.fused_optimizer = true}), [&] {
      ++graphs;
      return std::make_unique<RecordedWork>(replays);
    });
    for (int i = 0; i < 20; ++i) {
      net[1]->train(i < 8);
      if (i == 14) {
        plain->state().clear();
      }
      const auto batch = images(i == 5 ? 3 : 8);
      graphed ? step(batch) : train_step(net, {}, batch, *plain);
      schedule.step();
    }
    return net;
  };
  CHECK(distance(run(true), run(false)) < 1e-4);
  CHECK(graphs == 3);
  CHECK(replays == 20 - 1 - (3 * GraphedStep::kWarmUps));
}

TEST_CASE_METHOD(Sandbox, "a step that draws random numbers on the host is never replayed") {
  const auto net = conv_net(0.5);
  optim::SGD optimizer(net->parameters(), 0.1);
  int replays = 0;
  GraphedStep step(net, {}, optimizer, [&] { return std::make_unique<RecordedWork>(replays); });
  for (int i = 0; i < 6; ++i) {
    step(images(8));
  }
  CHECK(replays == 0);
  CHECK_THAT(step.obstacle(), has("random numbers on the host"));
}

TEST_CASE_METHOD(Sandbox, "a step that waits for the device is never captured") {
  const auto net = conv_net();
  optim::SGD optimizer(net->parameters(), 0.1);
  int replays = 0;
  GraphedStep step(net, {}, optimizer, [&] {
    auto graph = std::make_unique<RecordedWork>(replays);
    graph->waits = true;
    return graph;
  });
  for (int i = 0; i < 6; ++i) {
    step(images(8));
  }
  CHECK(replays == 0);
  CHECK_THAT(step.obstacle(), has("waits for the GPU"));
}

TEST_CASE_METHOD(Sandbox, "a host-side value that changes ends the graph, and nothing else does") {
  static constexpr int kSteps = (2 * GraphedStep::kFirstCheck) + 5;
  const auto [changes_at, expected_replays, reason] = GENERATE(table<int, int, std::string>({
      {2, 0, "which a graph would freeze"},
      {70, (2 * GraphedStep::kFirstCheck) - GraphedStep::kWarmUps - 2, "up to 63 steps"},
      {kSteps, kSteps - GraphedStep::kWarmUps - 2, ""},
  }));
  int replays = 0;
  std::string obstacle;
  const auto run = [&, changes_at = changes_at](bool graphed) {
    auto net = conv_net();
    optim::SGD optimizer(net->parameters(), optim::SGDOptions(0.01).momentum(0.5));
    double temperature = 1;
    const Loss loss = [&](const at::Tensor& output, const at::Tensor& target) {
      return at::cross_entropy_loss(output / temperature, target);
    };
    GraphedStep step(net, loss, optimizer, [&] { return std::make_unique<RecordedWork>(replays); });
    for (int i = 0; i < kSteps; ++i) {
      temperature = i < changes_at ? 1 : 1 + 1e-9;
      graphed ? step(images(4)) : train_step(net, loss, images(4), optimizer);
    }
    obstacle += step.obstacle();
    return net;
  };
  CHECK(distance(run(true), run(false)) < 1e-3);
  CHECK(replays == expected_replays);
  CHECK(obstacle.empty() == reason.empty());
  CHECK_THAT(obstacle, has(reason));
}

TEST_CASE_METHOD(Sandbox, "a host trace follows what a graph freezes, and not what it reads") {
  const auto input = torch::ones({4});
  auto scale = torch::ones({4});
  std::vector<std::int64_t> shape{2, 2};
  bool rectifies = false;
  const auto trace = [&](c10::Device device = at::kCPU) {
    return host_trace_of([&] { (rectifies ? input.relu() : input).mul(scale).view(shape).sum(); },
                         device);
  };
  const auto first = trace();
  const auto seen_from_a_gpu = trace(at::kCUDA);
  scale.fill_(2);
  CHECK(trace() == first);
  CHECK(trace(at::kCUDA) != seen_from_a_gpu);  // There, the scale is a value on the host.
  SECTION("another tensor") { scale = scale.clone(); }
  SECTION("another number") { shape = {1, 4}; }
  SECTION("another branch") { rectifies = true; }
  CHECK(trace() != first);
}

TEST_CASE_METHOD(Sandbox, "mode guards give each submodule its own flag back") {
  auto net = conv_net();
  net[1]->eval();
  {
    const auto guard = eval_mode(net);
    CHECK_FALSE(net[0]->is_training());
  }
  CHECK(net[0]->is_training());
  CHECK_FALSE(net[1]->is_training());
}
