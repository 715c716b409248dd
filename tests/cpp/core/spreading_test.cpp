// Tests the plan for several ranks: DDP or FSDP, and which layers are sharded together.

#include "autotrainer/plan/candidates.h"
#include "autotrainer/plan/plan.h"
#include "catch.h"
#include "fixtures.h"
#include "plan/units.h"

using namespace autotrainer;

namespace {

/// A rank of two nodes with four GPUs each.
Plan plan_for(const Request& request, int capability = 90, bool batch_norm = false) {
  return plan(gpu_machine(capability), {.world_size = 8, .nodes = 2, .procs_per_node = 4},
              {.current = {.threads = 8}, .gpu = 0, .batch_size = 32, .casts_shards = !batch_norm},
              request);
}

/// An embedding, a list of four blocks with a matrix each, and a head.
std::vector<Layer> language_model() {
  std::vector<Layer> layers = {
      {}, {.parent = 0, .bytes = 8 * kMiB}, {.parent = 0, .is_stack = true, .callable = false}};
  for (int block = 0; block < 4; ++block) {
    layers.push_back({.parent = 2});
    layers.push_back({.parent = 3 + (2 * block), .bytes = 4 * kMiB, .is_matrix = true});
  }
  layers.push_back({.parent = 0, .bytes = 8 * kMiB, .is_matrix = true, .tied_to = 1});
  return layers;
}

}  // namespace

TEST_CASE("several ranks plan DDP, within their share of the cores") {
  const auto result = plan_for({.cpu_offload = true, .static_graph = true});
  CHECK(result.wrapping.strategy == Strategy::ddp);
  CHECK(result.wrapping.static_graph);
  CHECK_FALSE(result.wrapping.cpu_offload);
  CHECK(result.settings.threads == 2);
  CHECK_THAT(result.summary, has("DDP on 8 ranks") && has("2 threads"));
  CHECK_THAT(to_text(result.notes), has("a step sees 256 samples") && has("it needs fsdp=True"));
}

TEST_CASE("FSDP gathers in bf16 only where that is safe") {
  const auto result = plan_for({.amp = true,
                                .fsdp = true,
                                .cpu_offload = true,
                                .find_unused_parameters = true,
                                .activation_offload = true});
  CHECK(result.wrapping.strategy == Strategy::fsdp);
  CHECK((result.wrapping.bf16_parameters && result.wrapping.cpu_offload &&
         result.wrapping.activation_offload));
  CHECK_THAT(to_text(result.notes), has("find_unused_parameters is ignored"));
  CHECK_FALSE(plan_for({.fsdp = true}).wrapping.bf16_parameters);
  CHECK_FALSE(plan_for({.amp = true, .fsdp = true}, 75).wrapping.bf16_parameters);
  CHECK_FALSE(
      plan_for({.amp = true, .fsdp = true}, 90, /*batch_norm=*/true).wrapping.bf16_parameters);
}

TEST_CASE("units are the members of stacks, and hold no end of a tie") {
  auto layers = language_model();
  CHECK(sharding_units(layers) == std::vector{3, 5, 7, 9});
  CHECK(checkpointed_blocks(layers) == std::vector{3, 5, 7, 9});
  layers[8].tied_to = 4;
  CHECK(sharding_units(layers) == std::vector{5, 9});
  layers[2].is_stack = false;
  CHECK(sharding_units(layers) == std::vector{6, 10});
  CHECK(checkpointed_blocks(layers).empty());
}

TEST_CASE("a weight is gathered with its bias, and runs stay a small part of the model") {
  std::vector<std::int64_t> sizes;
  for (int layer = 0; layer < 32; ++layer) {
    sizes.insert(sizes.end(), {16 * kMiB, 8192});
  }
  const auto ends = gather_runs(sizes);
  CHECK(ends.size() == 16);
  CHECK(ends.front() == 4);
  CHECK(gather_runs({5}) == std::vector<std::size_t>{1});
  CHECK(gather_runs({}).empty());
}
