// The registry of speed techniques: what each offers on any hardware, and that each one which runs
// here equals stock LibTorch, was really called, and undoes itself.

#include "plan/technique.h"

#include <algorithm>

#include "autotrainer/plan/plan.h"
#include "base/text.h"
#include "core/fixtures.h"
#include "fixtures.h"
#include "kernels/bernoulli.h"

using namespace autotrainer;

namespace {

/// The candidates that would be tried, in order.
std::string tried(const Machine& machine, const Traits& traits, const Request& request) {
  std::vector<std::string> labels;
  for (const auto& candidate : search_space(machine, {}, traits, request).candidates) {
    if (candidate.obstacle.empty()) {
      labels.push_back(candidate.label);
    }
  }
  return join(labels, ", ");
}

/// Trains a net that has something for every technique, and returns its losses.
torch::Tensor losses_under(const std::string& only, bool by_rmsprop) {
  namespace nn = torch::nn;
  const ScopedVariable variable("AUTOTRAINER_ONLY", only);
  torch::manual_seed(0);
  nn::Sequential images(nn::Conv2d(3, 8, 1), nn::GroupNorm(2, 8),
                        nn::MaxPool2d(nn::MaxPool2dOptions(2).stride(1)), nn::Conv2d(8, 64, 2),
                        nn::Tanh());
  nn::GRU gru(16, 16);
  nn::Linear head(1024, 4);
  const nn::ModuleList net(images, gru, head);
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  if (by_rmsprop) {
    const auto options = torch::optim::RMSpropOptions(1e-4).momentum(0.5).centered(true).eps(1e-3);
    optimizer = std::make_unique<torch::optim::RMSprop>(net->parameters(), options);
  } else {
    optimizer = std::make_unique<torch::optim::AdamW>(net->parameters(), 1e-3);
  }
  const Batch batch{.data = torch::randn({64, 3, 6, 6}), .target = torch::randint(4, {64})};
  const Model plain(net.ptr(), [=](const torch::Tensor& input) mutable {
    const auto features = images->forward(torch::dropout(input, 0.1, true)).flatten(2);
    const auto heads = std::get<0>(gru(features)).unsqueeze(1);
    const auto logits = head(at::scaled_dot_product_attention(heads, heads, heads).flatten(1));
    // The loss and the norm are served only inside the model's call.
    return logits * (at::cross_entropy_loss(logits, batch.target) / at::linalg_vector_norm(logits));
  });
  const auto prepared = prepare(plain, batch, *optimizer);
  std::vector<torch::Tensor> losses(4);
  std::ranges::generate(losses,
                        [&] { return train_step(prepared.model, {}, batch, prepared.optimizer); });
  return torch::stack(losses);
}

}  // namespace

TEST_CASE("candidates come cheapest first, and follow the hardware") {
  CHECK(
      tried(cpu_machine(), conv_net_traits({}), {}) ==
      "native loader, workers=2, workers=8, fused rnn, fused attention, fast matmul, fast conv, "
      "small conv, fast norm, fast pooling, fast activation, fused optimizer, memory pool, "
      "fused loss, fast clipping, channels_last, threads=4, threads=2, threads=1, compile=default");
  auto machine = cpu_machine();
  machine.cpu.bf16 = true;
  machine.cpu.quota = 3;
  CHECK_THAT(tried(machine, conv_net_traits({}), {}), has("bf16") && has("threads=3"));
  CHECK_THAT(tried(gpu_machine(75), conv_net_traits(0), {.owns_step = true}),
             has("fp16") && !has("bf16") && !has("TF32") && !has("memory pool"));
}

TEST_CASE("what would break an unchanged loop is tried only where we run the step") {
  auto traits = conv_net_traits(0);
  traits.obstacles["cuda_graph"] = "";
  CHECK_THAT(tried(gpu_machine(90), traits, {}),
             has("TF32, bf16") && has("max-autotune-no-cudagraphs") && !has("fp16") &&
                 !has("reduce-overhead") && !has("CUDA graph"));
  CHECK_THAT(tried(gpu_machine(90), traits, {.owns_step = true}),
             has("fp16") && has("CUDA graph") && has("reduce-overhead"));
  CHECK_THAT(tried(gpu_machine(90), traits, {.owns_step = true, .allow_cudagraphs = false}),
             !has("CUDA graph") && !has("reduce-overhead"));
}

TEST_CASE("amp=False rules out every lower precision") {
  CHECK_THAT(tried(gpu_machine(90), conv_net_traits(0), {.amp = false, .owns_step = true}),
             !has("TF32") && !has("bf16") && !has("fp16"));
}

TEST_CASE("a search leaves out what the wrapping cannot carry") {
  const auto space =
      search_space(gpu_machine(90), {.world_size = 2},
                   {.gpu = 0, .image_weights = true, .obstacles = {{"cuda_graph", ""}}},
                   {.fsdp = true, .owns_step = true});
  for (const auto* label : {"channels_last", "CUDA graph"}) {
    const auto found = std::ranges::find(space.candidates, label, &Candidate::label);
    REQUIRE(found != space.candidates.end());
    CHECK_FALSE(found->obstacle.empty());
  }
}

TEST_CASE("AUTOTRAINER_WITHOUT rules techniques out of the search and of a GPU's rules") {
  const auto without = [](const char* keys) {
    return Request{
        .owns_step = true,
        .filter = TechniqueFilter::read(Environment(Variables{{"AUTOTRAINER_WITHOUT", keys}}))};
  };
  const auto traits = conv_net_traits(0);
  CHECK(tried(gpu_machine(90), traits, without("all")).empty());
  CHECK(plan(gpu_machine(90), {}, traits, without("all")).settings == traits.current);
  const auto some = plan(gpu_machine(80), {}, traits, without(" TF32, native_loader, workers,"));
  CHECK(differences(some.settings, traits.current) ==
        std::vector<std::string>{"pin_memory", "fused optimizer", "cudnn.benchmark", "bf16",
                                 "channels_last"});
  CHECK_THAT(to_text(some.notes), has("rules out native_loader, tf32, workers"));
  CHECK_THROWS_WITH(validate(without("tf23")), has("'tf23'") && has("tf32"));
}

TEST_CASE("bf16 is not tried where a part would run in unscaled fp16") {
  auto traits = conv_net_traits(0);
  traits.bf16_obstacle = "a part would run in fp16";
  CHECK_THAT(tried(gpu_machine(90), traits, {.owns_step = true}), has("fp16") && !has("bf16"));
}

TEST_CASE("AUTOTRAINER_ONLY applies what can run, and names the rest") {
  const Request request{.owns_step = true,
                        .filter = {.only = {{"cudnn_benchmark", "bf16", "fp16", "small_conv"}}}};
  const auto traits = conv_net_traits(0);
  const auto result = plan(gpu_machine(90), {}, traits, request);
  CHECK(differences(result.settings, traits.current) ==
        std::vector<std::string>{"cudnn.benchmark", "bf16"});
  CHECK_THAT(to_text(result.notes),
             has("fp16 is ignored: bf16 excludes it") && has("small_conv is ignored"));
}

TEST_CASE("a key without a member of Settings travels through JSON, and is named") {
  Settings settings;
  settings.set("later_technique");
  const auto json = Report{.config = settings}.to_json();
  CHECK_THAT(json, has("\"later_technique\": true"));
  CHECK(Report::from_json(json).config == settings);
  CHECK(differences(settings, {}) == std::vector<std::string>{"later technique"});
  CHECK(TechniqueFilter().restricted(settings, {}) == Settings());
  CHECK_THROWS_WITH(register_technique({.key = "threads"}), has("already"));
}

TEST_CASE_METHOD(Sandbox, "each technique for a CPU runs, equals stock, and undoes itself") {
  // A C++ loader is always native, and the others need a GPU or Python.
  std::set<std::string> elsewhere = {"native_loader", "workers", "pin_memory", "cudnn_benchmark",
                                     "tf32",          "fp16",    "cuda_graph", "compile"};
  for (const auto& [key, runs] : {std::pair("bf16", detect().cpu.bf16),
                                  {"fast_dropout", bernoulli_matches_torch()},
                                  {"fused_dropout", bernoulli_matches_torch()}}) {
    if (!runs) {
      elsewhere.insert(key);
    }
  }
  torch::set_num_threads(3);  // No offer has this count, so the technique "threads" changes it.
  const auto before = current_backend();
  for (const auto* technique : techniques()) {
    CAPTURE(technique->key);
    const bool by_rmsprop = technique->key == "one_pass_optimizer";
    const auto stock = losses_under("", by_rmsprop);
    const auto& uses = uses_of(technique->key);
    const auto at_first = uses.load();
    const auto losses = losses_under(technique->key, by_rmsprop);
    CHECK((uses > at_first) != elsewhere.contains(technique->key));
    const std::array tolerances = {0.0, 1e-4, 3e-2};
    CHECK(torch::allclose(losses, stock, tolerances.at(static_cast<int>(technique->exactness)), 0));
    apply_backend(before);
    const auto afterwards = uses.load();
    CHECK(losses_under("", by_rmsprop).equal(stock));
    CHECK(uses == afterwards);
  }
}
