// Tests the forecast of how a config's run is spread over GPUs, and the validation of configs.

#include "run/forecast.h"

#include "autotrainer/plan/config.h"
#include "catch.h"
#include "fixtures.h"
#include "support.h"

using namespace autotrainer;

namespace {

Measurement large_model() {
  return {.gpu = "H200",
          .samples_per_step = 8,
          .steps_per_epoch = 1000,
          .step_seconds = 2,
          .memory = {.parameters = 20 * kGiB,
                     .gradients = 20 * kGiB,
                     .optimizer_state = 40 * kGiB,
                     .activations = 10 * kGiB,
                     .peak = 92 * kGiB,
                     .capacity = 140 * kGiB,
                     .largest_unit = kGiB}};
}

}  // namespace

TEST_CASE("the forecast takes DDP where it fits, and else shards once there are enough GPUs") {
  const auto roomy = forecast(large_model(), {.epochs = 3, .price = 2}).projections;
  CHECK(roomy[0].strategy == Strategy::alone);
  CHECK(roomy[0].epoch_seconds == 2000);
  CHECK(roomy[0].cost.value_or(0) == Approx(2 * 3 * 2000 / 3600.0));
  CHECK(roomy[3].strategy == Strategy::ddp);
  CHECK(roomy[3].epoch_seconds.value_or(0) == Approx(125 * (2 + (35.0 * kGiB / 25e9))));

  const auto tight = forecast(large_model(), {.gpu_memory = 40 * kGiB});
  CHECK(!tight.projections[1].strategy);
  CHECK(!tight.projections[1].epoch_seconds);
  CHECK(tight.projections[2].strategy == Strategy::fsdp);
  CHECK(tight.projections[2].bytes == (12 + 20 + 3) * kGiB);
  CHECK(tight.projections[3].epoch_seconds > roomy[3].epoch_seconds);
  CHECK_THAT(tight.text(), has("none fits") && has("gradient_checkpointing") && !has("CPU"));
}

TEST_CASE("a stream without a length gets no times") {
  auto measured = large_model();
  measured.steps_per_epoch = 0;
  const auto result = forecast(measured, {.price = 1});
  CHECK(!result.projections[0].cost);
  CHECK_THAT(result.text(), has("has no length"));
}

TEST_CASE("a config keeps on GPUs what it would lose on a CPU") {
  std::string said;
  const TrainConfig config{
      .strategy = Strategy::deepspeed, .precision = Precision::bf16, .pin_memory = true};
  auto resolved = resolve(config, {.gpu = gpu_machine(80).gpus[0], .ranks = 2}, log_into(said));
  CHECK(std::exchange(resolved.backend, std::nullopt) == Transport::nccl);
  CHECK((resolved == config));
  const RunTarget old_gpu{.gpu = gpu_machine(75).gpus[0], .ranks = 2};
  CHECK(resolve({.backend = Transport::gloo}, old_gpu, log_into(said)).backend == Transport::gloo);
  CHECK(said.empty());
  resolve(config, old_gpu, log_into(said));
  CHECK_THAT(said, has("only emulates bf16"));
  CHECK_THROWS_WITH(resolve(config, {.ranks = 2, .python = false}, Log()), has("needs Python"));
}

TEST_CASE("a config that is made in code has the ranges of a file") {
  CHECK_THROWS_WITH(resolve({.gradient_accumulation_steps = 0}, {}, Log()),
                    has("gradient_accumulation_steps is 0, and must be from 1"));
  CHECK_THROWS_WITH(resolve({.max_grad_norm = -1}, {}, Log()), has("max_grad_norm is -1"));
}
