// Tests the settings that fixed rules plan for a given machine, model and request.

#include "autotrainer/plan/plan.h"

#include "autotrainer/plan/candidates.h"
#include "catch.h"
#include "fixtures.h"

using namespace autotrainer;

TEST_CASE("capability 7.5 plans fp16 with a scaler, and 8.0 plans bf16") {
  const auto turing = plan(gpu_machine(75), {}, conv_net_traits(0), {});
  CHECK(turing.settings.precision == Precision::fp16);
  CHECK_FALSE(turing.settings.tf32);
  CHECK_THAT(turing.summary, has("fp16 with a scaler"));
  const auto ampere = plan(gpu_machine(80), {}, conv_net_traits(0), {});
  CHECK(ampere.settings.precision == Precision::bf16);
  CHECK(ampere.summary ==
        "GPU 0 (GPU): cudnn.benchmark, TF32, native loader, pin_memory, fused optimizer, AMP in "
        "bf16 inside train_step() or autocast_context() (hyperparameters untouched)");
}

TEST_CASE("bf16 is no rule where a part would run in unscaled fp16") {
  auto traits = conv_net_traits(0);
  traits.bf16_obstacle = "a part would run in fp16";
  const auto ampere = plan(gpu_machine(80), {}, traits, {});
  CHECK(ampere.settings.precision == Precision::fp32);
  CHECK_THAT(to_text(ampere.notes), has("AMP stays off: a part would run in fp16"));
  CHECK(plan(gpu_machine(75), {}, traits, {}).settings.precision == Precision::fp16);
}

TEST_CASE("quota 4, affinity 12 and two local ranks give 2 cores each") {
  auto machine = cpu_machine();
  machine.cpu = {.logical = 12, .physical = 12, .quota = 4};
  const auto share = share_of(machine, {.world_size = 2, .procs_per_node = 2});
  CHECK(share.cores == 2);
  CHECK(share.threads == 2);
  CHECK(share.memory_bytes == 32 * kGiB);
  CHECK_THAT(share.limited_by, has("quota"));
  machine.cpu.quota = 0.5;
  CHECK(share_of(machine, {}).cores == 1);
}

TEST_CASE("SLURM's cores are shared once, whether or not srun binds the tasks") {
  const Job job{.procs_per_node = 4,
                .allocation = {.cpus_per_task = 6, .cpus_on_node = 24, .memory_bytes = 8 * kGiB}};
  auto machine = cpu_machine();
  for (const int affinity : {6, 24, 64}) {
    machine.cpu = {.logical = affinity, .physical = affinity};
    CHECK(share_of(machine, job).cores == 6);
  }
  CHECK(share_of(machine, job).memory_bytes == 2 * kGiB);
}

TEST_CASE("64 MiB of shared memory and 16 MiB batches cap workers and prefetch") {
  auto machine = gpu_machine(80);
  machine.shared_memory_bytes = 64 * kMiB;
  auto traits = conv_net_traits(0);
  traits.loader = {.batch_bytes = 16 * kMiB, .native_obstacle = "the data set is the user's own"};
  CHECK(plan(gpu_machine(80), {}, traits, {}).settings.loader.workers == 8);
  const auto capped = plan(machine, {}, traits, {});
  CHECK(capped.settings.loader.workers == 2);
  CHECK(capped.settings.loader.prefetch == 1);
  CHECK_THAT(to_text(capped.notes),
             has("64 MiB of shared memory") && has("16 MiB") && has("--shm-size"));
  machine.shared_memory_bytes = 16 * kMiB;
  CHECK(plan(machine, {}, traits, {}).settings.loader == LoaderSettings{.pin_memory = true});
}

TEST_CASE("batches that are quickly made, or few, get no workers") {
  const auto workers = [](double seconds, std::int64_t batches) {
    auto traits = conv_net_traits(0);
    traits.loader->native_obstacle = "the data set is the user's own";
    traits.loader->batch_seconds = seconds;
    traits.loader->batches = batches;
    return plan(gpu_machine(80), {}, traits, {}).settings.loader.workers;
  };
  CHECK(workers(0.02, 100) == 8);
  CHECK(workers(0.001, 10000) == 0);
  CHECK(workers(0.02, 4) == 0);
}

TEST_CASE("a setting that the user made stays") {
  auto traits = conv_net_traits(0);
  traits.current.loader = {.workers = 3, .prefetch = 5, .pin_memory = true};
  traits.tf32_set_by_user = traits.deterministic = true;
  traits.obstacles["fused_optimizer"] = "foreach was set by hand";
  CHECK(plan(gpu_machine(90), {}, traits, {.amp = false}).settings == traits.current);
}

TEST_CASE("amp follows optimize unless it is given") {
  const auto settings = [](const Request& request) {
    return plan(gpu_machine(80), {}, conv_net_traits(0), request).settings;
  };
  CHECK(settings({.optimize = false}) == conv_net_traits(0).current);
  CHECK(settings({.optimize = false, .amp = true}) ==
        Settings{.threads = 8, .precision = Precision::bf16});
  CHECK(settings({.amp = false}).precision == Precision::fp32);
  CHECK(settings({.compile = true, .compile_mode = CompileMode::max_autotune}).compile ==
        CompileMode::max_autotune);
  CHECK(settings({.owns_step = true}).fused_optimizer);
  CHECK(settings({.owns_step = true}).channels_last);
}

TEST_CASE("on a CPU nothing changes, and each ignored option is named") {
  const auto result = plan(cpu_machine(), {}, conv_net_traits({}),
                           {.amp = true, .compile = true, .auto_bs = true, .cpu_offload = true});
  CHECK(result.settings == conv_net_traits({}).current);
  CHECK_FALSE(result.grow_batch);
  CHECK_THAT(to_text(result.notes), has("amp is ignored") && has("compile is ignored") &&
                                        has("auto_bs is ignored") && has("it needs fsdp=True"));
}

TEST_CASE("requests that cannot be served are refused") {
  CHECK_THROWS_AS(validate({.static_graph = true, .find_unused_parameters = true}),
                  std::invalid_argument);
}

TEST_CASE("cudnn.benchmark is on in every trial, as torch would keep the baseline's plans") {
  const auto baseline = [](const Request& request) {
    return search_space(gpu_machine(80), {}, conv_net_traits(0), request).baseline;
  };
  CHECK(baseline({.autotune = true}).cudnn_benchmark);
  CHECK(!baseline({.optimize = false, .autotune = true}).cudnn_benchmark);
  CHECK_THAT(plan(gpu_machine(80), {}, conv_net_traits(0), {.autotune = true}).summary,
             has("cudnn.benchmark"));
}

TEST_CASE("from capability 9.0, cudnn.benchmark is on only if it is asked for by name") {
  const auto traits = conv_net_traits(0);
  CHECK_FALSE(plan(gpu_machine(90), {}, traits, {}).settings.cudnn_benchmark);
  CHECK_FALSE(
      search_space(gpu_machine(90), {}, traits, {.autotune = true}).baseline.cudnn_benchmark);
  Request by_name;
  by_name.filter.only.emplace().insert("cudnn_benchmark");
  CHECK(plan(gpu_machine(90), {}, traits, by_name).settings.cudnn_benchmark);
}
