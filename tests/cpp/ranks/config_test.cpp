// Tests training and resuming from a config file on several ranks.

#include "../torch/fixtures.h"
#include "base/files.h"

using namespace autotrainer;

namespace {

template <typename Kind = torch::optim::AdamW>
Position train_from(const TrainConfig& config, Stoppable& run) {
  Kind optimizer(run.net->parameters(), 0.01);
  return train(run.model(), run.training, optimizer, config, {.validation = run.validation});
}

template <typename Kind>
void check_resuming(TrainConfig config, const std::filesystem::path& folder) {
  Stoppable unbroken;
  const auto expected = train_from<Kind>(config, unbroken);
  CHECK(expected.scores.back() < expected.scores.front());
  config.save_path = Group::world().peers().all_gather(folder).front();
  Stoppable first;
  first.signal_at = rank() == world_size() - 1 ? 13 : 0;
  CHECK_THROWS_AS(train_from<Kind>(config, first), Preempted);
  Stoppable second(/*seed=*/7);
  const auto resumed = train_from<Kind>(config, second);
  CHECK(second.passes < unbroken.passes);
  CHECK(resumed.scores.back() ==
        Approx(expected.scores.back()).epsilon(world_size() > 2 ? 1e-2 : 0));
  barrier();
}

}  // namespace

TEST_CASE_METHOD(Sandbox, "a C++ program trains from a config file, and resumes") {
  write_file(
      cache.path / "config.yaml",
      "training: {epochs: 4, batch_size: 7, gradient_accumulation_steps: 2, max_grad_norm: 1}\n"
      "precision: {mode: FP16, initial_scale: 1e7}\n");
  const auto config = read_config(cache.path / "config.yaml");
  check_resuming<torch::optim::AdamW>(config, cache.path / "adamw");
  check_resuming<torch::optim::RMSprop>(config, cache.path / "rmsprop");
  const Stoppable loaded;
  auto net = loaded.net;
  torch::load(net, cache.path / "adamw/run.weights.pt");
  CHECK(evaluate(net, loaded.validation, Metric::accuracy) > 0.6);
}

TEST_CASE_METHOD(Sandbox, "the parts of a step add up to its whole batch") {
  const Stoppable data;
  const auto run = [&](const TrainConfig& config) {
    torch::manual_seed(0);
    const torch::nn::Linear net(4, 3);
    torch::optim::SGD optimizer(net->parameters(), 0.5);
    train(net, data.training, optimizer, config);
    return net;
  };
  const auto whole = run({.batch_size = 70, .max_grad_norm = 0.1});
  CHECK(distance(whole,
                 run({.batch_size = 14, .gradient_accumulation_steps = 5, .max_grad_norm = 0.1})) <
        1e-5);
  CHECK(distance(whole, run({.batch_size = 70})) > 0.1);
  const auto rounded =
      distance(whole, run({.batch_size = 70, .max_grad_norm = 0.1, .precision = Precision::bf16}));
  CHECK((rounded > 0 && rounded < 0.02));
  CHECK(distance(run({.epochs = 1,
                      .precision = Precision::fp16,
                      .loss_scale = LossScale::fixed,
                      .initial_scale = 1e9}),
                 run({.epochs = 9,
                      .precision = Precision::fp16,
                      .loss_scale = LossScale::fixed,
                      .initial_scale = 1e9})) == 0);
}

TEST_CASE_METHOD(Sandbox, "a fit's card is replayed exactly") {
  Stoppable first;
  fit(first.model(), first.training, first.validation,
      {.search = {.trials = 4, .metric = Metric::f1},
       .epochs = 4,
       .save_path = cache.path / "net.pt"});
  Stoppable second;
  const auto card = cache.path / "net.card.json";
  const auto result = replay(card, second.model(), second.training, second.validation);
  CHECK(result.exact);
  CHECK(result.differences.empty());
  CHECK(second.passes <= 4 * 120 / 4);
  CHECK(distance(second.net, first.net) == 0);
  CHECK_THAT(replay(card, second.model(), second.training, second.validation).text(),
             has("another set of initial weights") && has("differs from epoch 1"));
}

TEST_CASE_METHOD(Sandbox, "a config's run is the same sharded, and resumes either way", "[ranks]") {
  TrainConfig config{
      .epochs = 12, .batch_size = 10, .gradient_accumulation_steps = 2, .max_grad_norm = 1};
  Stoppable copied;
  const auto expected = train_from<torch::optim::SGD>(config, copied);
  check_resuming<torch::optim::AdamW>(config, cache.path / "ddp");
  config.strategy = Strategy::fsdp;
  Stoppable sharded;
  CHECK(train_from<torch::optim::SGD>(config, sharded).losses.back() ==
        Approx(expected.losses.back()).epsilon(1e-4));
  check_resuming<torch::optim::AdamW>(config, cache.path / "fsdp");
}
