// Tests the parts of tuning and training that need no torch: checkpoint files, quasi-random points,
// the range test, batch splits, bottleneck detection and TF_CONFIG.

#include <cmath>
#include <set>

#include "autotrainer/monitor/pace.h"
#include "autotrainer/recipe/pins.h"
#include "autotrainer/run/halving.h"
#include "base/files.h"
#include "base/sealed_file.h"
#include "catch.h"
#include "support.h"
#include "system/tf_config.h"

using namespace autotrainer;

TEST_CASE("any flipped bit or missing byte of a sealed file is noticed") {
  const TempFolder folder;
  const auto path = folder.path / "file";
  write_file(path, "payload");
  seal(path, 3, "header");
  const auto found = unseal(path);
  CHECK((found.version == 3 && found.header == "header" && found.payload_bytes == 7));
  const auto whole = read_file(path).value_or("");
  for (std::size_t i = 0; i < whole.size(); ++i) {
    auto flipped = whole;
    flipped[i] = static_cast<char>(flipped[i] ^ (1 << (i % 8)));
    for (const auto& damaged : {flipped, whole.substr(0, i)}) {
      write_file(path, damaged);
      CHECK_THROWS_AS(unseal(path), DamagedFile);
    }
  }
  seal(path, Checkpoints::kFormat + 1, "{}");
  CHECK_THROWS_WITH(Checkpoints(path, {}, {}, Log(false)).load(), has("Upgrade autotrainer"));
}

TEST_CASE("quasi-random points cover each range evenly") {
  const Space space = {{"lr", loguniform(1e-5, 1)}, {"epochs", integer(1, 5)}};
  std::map<std::int64_t, int> decades;
  std::map<std::int64_t, int> epochs;
  for (std::int64_t number = 0; number < 20; ++number) {
    const auto point = quasi_random(space, number, 1);
    ++decades[std::lround(std::floor(std::log10(std::get<double>(point.at("lr")))))];
    ++epochs[std::get<std::int64_t>(point.at("epochs"))];
  }
  for (const auto& counts : {decades, epochs}) {
    CHECK(counts.size() == 5);
    CHECK(std::ranges::all_of(counts, [](auto& each) { return std::abs(each.second - 4) <= 1; }));
  }
}

TEST_CASE("the range test backs off from the lowest loss, and does not trust a flat curve") {
  const auto valley = [](double lr) { return 2 - std::exp(-std::pow(std::log10(lr) + 2, 2)); };
  CHECK(range_test(valley, {}).lr == Approx(1.2e-3).epsilon(0.4));
  int step = 0;
  CHECK(range_test([&](double) { return 2 + (0.1 * std::sin(2.0 * ++step)); }, {}).lr == 1e-3);
}

TEST_CASE("a batch is split exactly, for any target, devices and room") {
  for (std::int64_t share = 1; share < 60; ++share) {
    for (std::int64_t most = 1; most < 70; most += 3) {
      const auto pin = split_batch(3 * share, 3, most);
      REQUIRE(pin.device_batch * pin.accumulate_grad_batches == share);
      REQUIRE(pin.device_batch <= most);
      for (auto larger = pin.device_batch + 1; larger <= most; ++larger) {
        REQUIRE(share % larger != 0);
      }
    }
  }
}

TEST_CASE("one long gap is no bottleneck, and workers' bursts are") {
  Pace validated({.warmup = 0});
  Pace bursty({.warmup = 0});
  for (int step = 0; step < 48; ++step) {
    validated.add({.wait = step == 7 ? 100.0 : 0.0, .step = 1});
    bursty.add({.wait = step % 4 == 0 ? 12.0 : 0.0, .step = 1});
  }
  CHECK(validated.bottleneck().data_fraction == 0);
  CHECK_THAT(bursty.bottleneck().to_text(), has("dataloader is 75%"));
  CHECK(peak_flops("NVIDIA H100 PCIe") == 756e12);
  CHECK_FALSE(peak_flops("NVIDIA RTX A4000"));
}

TEST_CASE("TF_CONFIG has a worker for each task, also when ranks are dealt out in turns") {
  const Environment environment(Variables{{"SLURM_STEP_NODELIST", "n[1-2]"},
                                          {"SLURM_STEP_TASKS_PER_NODE", "2,1"},
                                          {"SLURM_NODEID", "1"}});
  CHECK(tf_config({.rank = 1, .world_size = 3, .nodes = 2, .master_port = 10}, environment) ==
        R"({"cluster":{"worker":["n1:11","n1:12","n2:13"]},"task":{"type":"worker","index":2}})");
  CHECK_THROWS_WITH(tf_config({.world_size = 4, .nodes = 2}, {}), has("srun"));
}

TEST_CASE("reading a checkpoint does not disturb a run that is saving it") {
  const TempFolder folder;
  const auto path = folder.path / "run.ckpt";
  Checkpoints saving(path, {}, {}, Log(false));
  const auto save = [&](const std::function<void(const std::filesystem::path&)>& meanwhile) {
    saving.save({}, {}, [&](const auto& /*shards*/) {
      return [&](const std::filesystem::path& file) {
        write_file(file, "payload");
        meanwhile(file);
      };
    });
  };
  const auto load = [&] { return Checkpoints(path, {}, {}, Log(false)).load().value_or(Saved()); };
  save([&](const auto& /*file*/) { load(); });
  CHECK(load().payload_bytes == 7);
  CHECK_THROWS(save([](const auto& file) { std::filesystem::remove(file); }));
  CHECK(load().payload_bytes == 7);
}
