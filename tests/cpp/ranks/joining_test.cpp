// Tests that our loops take the steps of the user's own, alone and on several ranks.

#include "../torch/fixtures.h"

using namespace autotrainer;

namespace {

torch::nn::Linear tagger() {
  torch::manual_seed(0);
  return torch::nn::Linear(4, 3);
}

/// Returns rows of 7 tokens, of which 1, 7, 0, 3, ... have a label.
Batch sentences(std::int64_t rows) {
  torch::manual_seed(1);
  const auto counts = torch::tensor({1, 7, 0, 3, 6}).repeat({rows}).slice(0, 0, rows).unsqueeze(1);
  return {.data = torch::randn({rows, 7, 4}),
          .target = torch::randint(3, {rows, 7}).masked_fill(torch::arange(7) >= counts, -100)};
}

at::Tensor token_loss(const at::Tensor& output, const at::Tensor& target) {
  return torch::cross_entropy_loss(output.flatten(0, 1), target.flatten());
}

at::Tensor summed_loss(const at::Tensor& output, const at::Tensor& target) {
  return torch::cross_entropy_loss(output.flatten(0, 1), target.flatten(), {}, at::Reduction::Sum);
}

at::Tensor masked_loss(const at::Tensor& output, const at::Tensor& target) {
  return (output.square().sum(-1) * (target >= 0)).sum() / (target >= 0).sum();
}

void stock_step(torch::nn::Linear& net, const Loss& loss, const Batch& batch,
                torch::optim::SGD& optimizer) {
  optimizer.zero_grad();
  loss(net(batch.data), batch.target).backward();
  torch::nn::utils::clip_grad_norm_(optimizer.param_groups()[0].params(), 0.4);
  optimizer.step();
}

Batch rows_of(const Batch& batch, std::int64_t first, std::int64_t end) {
  return {.data = batch.data.slice(0, first, end), .target = batch.target.slice(0, first, end)};
}

void check_weighted_accumulation(bool fsdp) {
  const std::int64_t ranks = world_size();
  const auto all = sentences(5 * ranks);
  auto plain = tagger();
  torch::optim::SGD plain_sgd(plain->parameters(), 0.5);
  stock_step(plain, token_loss, rows_of(all, 0, 3 * ranks), plain_sgd);
  stock_step(plain, token_loss, rows_of(all, 3 * ranks, 5 * ranks), plain_sgd);
  auto net = tagger();
  torch::optim::SGD sgd(net->parameters(), 0.5);
  const auto [model, optimizer] = prepare(net, rows_of(all, 0, 1), sgd, {.fsdp = fsdp});
  GradScaler scaler({.enabled = true});
  Accumulator accumulator(optimizer, {.steps = 3, .scaler = &scaler, .max_grad_norm = 0.4});
  for (std::int64_t row = rank(); row < 5 * ranks; row += ranks) {
    const auto [data, target] = rows_of(all, row, row + 1);
    accumulator.backward(token_loss(model(data), target), (target >= 0).sum().item<double>());
  }
  accumulator.finish();
  const GatheredState whole(model);
  CHECK(distance(net, plain) < 1e-6);
}

/// The last batch has one sample, which the other ranks repeat. The loss has a parameter.
void check_config_run(const Loss& inner) {
  const auto all = sentences((4 * world_size()) + 1);
  const auto run = [&](const auto& loop) {
    auto net = tagger();
    const auto scale = torch::ones(3).requires_grad_();
    torch::optim::SGD sgd({net->weight, net->bias, scale}, 0.5);
    loop(net, Loss([&](auto& output, auto& target) { return inner(output * scale, target); }), sgd);
    return torch::cat({net->weight.flatten(), scale});
  };
  const auto ours = run([&](auto& net, const Loss& loss, auto& sgd) {
    train(net, TensorLoader(all.data, all.target, {.batch_size = 2}), sgd,
          {.epochs = 2, .gradient_accumulation_steps = 3, .max_grad_norm = 0.4}, {.loss = loss});
  });
  const auto stock = run([&](auto& net, const Loss& loss, auto& sgd) {
    stock_step(net, loss, all, sgd);
    stock_step(net, loss, all, sgd);
  });
  CHECK(torch::allclose(ours, stock, 1e-5, 1e-6));
}

}  // namespace

TEST_CASE_METHOD(Sandbox, "weights give the step of the joined batch") {
  check_weighted_accumulation(false);
  for (const auto loss : {token_loss, summed_loss, masked_loss}) {
    check_config_run(loss);
  }
}

TEST_CASE_METHOD(Sandbox, "weights give the step of the joined batch on all ranks", "[ranks]") {
  check_weighted_accumulation(false);
  check_weighted_accumulation(true);
  for (const auto loss : {token_loss, summed_loss, masked_loss}) {
    check_config_run(loss);
  }
}

TEST_CASE_METHOD(Sandbox, "weights that are negative or missing are refused") {
  auto net = tagger();
  torch::optim::SGD sgd(net->parameters(), 0.5);
  Accumulator accumulator(sgd, {.steps = 3});
  CHECK_THROWS_WITH(accumulator.backward(net->weight.sum(), -1), has("weight is -1"));
  accumulator.backward(net->weight.sum());
  CHECK_THROWS_WITH(accumulator.backward(net->weight.sum(), 1), has("Only some batches"));
}

TEST_CASE_METHOD(Sandbox, "fit leaves a frozen module in evaluation mode, and trains the rest") {
  namespace nn = torch::nn;
  const Stoppable data;
  nn::BatchNorm1d frozen(4);
  nn::BatchNorm1d trained(4);
  nn::Sequential net(frozen, trained, nn::Linear(4, 3));
  frozen->weight.requires_grad_(false);
  frozen->bias.requires_grad_(false);
  net->train(GENERATE(true, false));
  frozen->eval();
  fit(net, data.training, data.validation, {.search = {.trials = 2}, .epochs = 1});
  CHECK(frozen->num_batches_tracked.item<int>() == 0);
  CHECK(trained->num_batches_tracked.item<int>() > 0);
}

TEST_CASE_METHOD(Sandbox, "the batch finder keeps the error of a batch of one") {
  const auto fail = [](std::int64_t) { throw std::runtime_error("CUDA out of memory: 9 GiB"); };
  CHECK_THROWS_WITH(find_batch_size(tagger(), fail), has("batch of 1 (CUDA out of memory: 9 GiB)"));
}
