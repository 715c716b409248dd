// Tests `enable` and `prepare` with `live`, under which a C++ program must train as it does alone.

#include "fixtures.h"
#include "plan/technique.h"

using namespace autotrainer;

namespace {

struct Ending {
  torch::nn::Sequential net;
  float next_random_number;
};

constexpr int kLiveSteps = 48;

/// Trains from a seed, on LibTorch's own objects unless `options` ask for handles.
Ending train_live(const std::optional<PrepareOptions>& options, double dropout = 0) {
  auto net = conv_net(dropout);
  torch::optim::AdamW adamw(net->parameters(), torch::optim::AdamWOptions(1e-2).eps(1e-3));
  const auto loop = [](auto& model, auto& optimizer) {
    for (int step = 0; step < kLiveSteps; ++step) {
      const auto batch = images(8);
      optimizer.zero_grad();
      torch::nn::functional::cross_entropy(model->forward(batch.data), batch.target).backward();
      optimizer.step();
    }
  };
  if (options) {
    auto [model, optimizer] = prepare(net, Batch(), adamw, *options);
    loop(model, optimizer);
  } else {
    loop(net, adamw);
  }
  return {.net = net, .next_random_number = torch::rand({}).item<float>()};
}

bool was_timed(const Report& report, const std::string& label) {
  return std::ranges::any_of(report.trials, [&](auto& trial) {
    return trial.label.ends_with(label) && trial.speedup.has_value();
  });
}

/// The timings decide whether a trial of threads comes first, and it can outlast a test's steps.
struct WithoutThreads : Sandbox {
  ScopedVariable without{"AUTOTRAINER_WITHOUT", "threads"};
};

const EnableOptions kEagerly{.amp = false, .expected_steps = 1'000'000'000, .cache = Cache::off};

}  // namespace

TEST_CASE_METHOD(Sandbox, "enable tunes a loop on LibTorch's own objects, and ends as stock") {
  const auto stock = train_live({}, 0.2);
  {
    const auto tuning = enable(kEagerly);
    const auto ours = train_live({}, 0.2);
    CHECK(distance(ours.net, stock.net) < 1e-4);
    CHECK(ours.next_random_number == stock.next_random_number);
    CHECK(tuning.report().run.value_or(RunSummary{}).steps == kLiveSteps);
    CHECK(was_timed(last_report(), "small conv"));
  }
  const auto uses = uses_of("small_conv").load();
  CHECK(current_backend() == backend);
  CHECK(distance(train_live({}, 0.2).net, stock.net) == 0);
  CHECK(uses_of("small_conv") == uses);
}

TEST_CASE_METHOD(WithoutThreads, "prepared handles get their layout and their update tuned too") {
  const auto stock = train_live({});
  const auto before = uses_of("channels_last").load();
  const auto tuning = enable(kEagerly);
  const auto ours = train_live(PrepareOptions{});
  CHECK(distance(ours.net, stock.net) < 1e-4);
  CHECK(ours.next_random_number == stock.next_random_number);
  CHECK(was_timed(tuning.report(), "AdamW: fused optimizer"));
  CHECK(uses_of("channels_last") > before + 2);  // Its check accounts for two.
}

TEST_CASE_METHOD(Sandbox, "live tuning lasts as long as its handles, and serves only them") {
  const auto stock = train_live({});
  const auto ours = train_live(PrepareOptions{.amp = false, .autotune = live});
  CHECK(distance(ours.net, stock.net) < 1e-4);
  CHECK(last_report().run.value_or(RunSummary{}).steps == kLiveSteps);
  CHECK(was_timed(last_report(), "fused optimizer"));
  CHECK(current_backend() == backend);
}

TEST_CASE_METHOD(Sandbox, "a C++ plan repeats a run bit for bit") {
  const EnableOptions options{.plan = cache.path / "plan.json"};
  const auto run = [&] {
    const auto tuning = enable(options);
    return train_live(PrepareOptions{}).net;
  };
  std::optional<ScopedVariable> only(std::in_place, "AUTOTRAINER_ONLY",
                                     "fused_optimizer,small_conv");
  const auto first = run();
  only.reset();
  const auto before = uses_of("fused_optimizer").load();
  CHECK(distance(run(), first) == 0);
  CHECK(uses_of("fused_optimizer") == before + kLiveSteps);
  CHECK_THROWS_WITH(enable({.expected_steps = 0}), has("number of steps"));
}

TEST_CASE_METHOD(WithoutThreads, "a layout that a C++ model cannot run in never reaches the run") {
  torch::nn::Conv2d conv(3, 8, 3);
  const Model viewing(conv.ptr(), [&](auto& x) { return conv(x).view({x.size(0), -1}); });
  torch::optim::SGD sgd(conv->parameters(), 0.01);
  const auto tuning = enable(kEagerly);
  const auto [model, optimizer] = prepare(viewing, Batch(), sgd);
  for (int step = 0; step < 12; ++step) {
    model->forward(images(8).data).square().mean().backward();
    optimizer.step();
    CHECK(conv->weight.is_contiguous());
  }
  CHECK_THAT(tuning.report().to_text(), has("view size is not compatible"));
}

TEST_CASE_METHOD(Sandbox, "the replicas of a live C++ run stay identical", "[ranks]") {
  const bool fsdp = GENERATE(false, true);
  const auto net = conv_net();
  torch::optim::AdamW adamw(net->parameters(), 1e-2);
  auto [model, optimizer] = prepare(net, Batch(), adamw, {.autotune = live, .fsdp = fsdp});
  torch::manual_seed(rank());
  std::string fused_steps;
  for (int step = 0; step < 24; ++step) {
    const auto before = uses_of("fused_optimizer").load();
    train_step(model, {}, images(8), optimizer);
    fused_steps += uses_of("fused_optimizer") > before ? "f" : ".";
  }
  CHECK_THAT(fused_steps, has("f"));
  const auto weights = fsdp ? torch::zeros(1) : net->parameters().back().detach();
  CHECK(Group::world().all_gather(weights).eq(weights).all().item<bool>());
  for (const auto& other : Group::world().peers().all_gather(fused_steps)) {
    CHECK(other == fused_steps);
  }
}
