// Tests that DDP and FSDP train as one process does. Every rank runs these tests, in lockstep.

#include <ATen/record_function.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "parallel/data_parallel.h"
#include "torch/fixtures.h"

using namespace autotrainer;
namespace nn = torch::nn;
namespace optim = torch::optim;

namespace {

/// Blocks, a weight that is used twice, a frozen one, and sizes that no number of ranks divides.
struct Net : nn::Module {
  explicit Net(int seed = 0) {
    torch::manual_seed(seed);
    table = register_parameter("table", torch::randn({11, 7}) / 3);
    shift = register_parameter("shift", torch::randn({}), /*requires_grad=*/false);
    recurrent = register_module("recurrent", nn::GRU(nn::GRUOptions(7, 7).batch_first(true)));
    for (int i = 0; i < 8; ++i) {
      blocks.emplace_back(
          register_module("block" + std::to_string(i),
                          nn::Sequential(nn::LayerNorm(nn::LayerNormOptions({7})),
                                         nn::Linear(7, 13), nn::Tanh(), nn::Linear(13, 7))));
    }
  }

  torch::Tensor forward(const torch::Tensor& tokens) {
    auto hidden = std::get<0>(recurrent(torch::embedding(table, tokens))).mean(1) + shift;
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      hidden = std::cmp_equal(i, skipped) ? hidden : hidden + blocks[i]->forward(hidden);
      after_block();
    }
    return hidden.mm(table.t());
  }

  torch::Tensor table;
  torch::Tensor shift;
  nn::GRU recurrent = nullptr;
  std::vector<nn::Sequential> blocks;
  int skipped = -1;
  std::function<void()> after_block = [] {};
};

using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(std::vector<torch::Tensor>)>;

std::unique_ptr<optim::Optimizer> sgd(const std::vector<torch::Tensor>& parameters) {
  return std::make_unique<optim::SGD>(parameters,
                                      optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.1));
}

TensorLoader tokens(std::int64_t rows, std::int64_t batch_size) {
  const auto generator = at::make_generator<at::CPUGeneratorImpl>(1);
  return {torch::randint(11, {rows, 3}, generator),
          torch::randint(11, {rows}, generator),
          {.batch_size = batch_size}};
}

/// One process on the joined batches, until it is spread.
struct Run {
  explicit Run(int steps, const MakeOptimizer& make = sgd, int seed = 0)
      : net(std::make_shared<Net>(seed)),
        plain(make(net->parameters())),
        model(net),
        loader(tokens(4L * world_size() * steps, 4L * world_size())),
        optimizer(*plain) {}

  void spread(const PrepareOptions& options) {
    auto prepared = prepare(model, loader.with({.batch_size = 4}), optimizer, options);
    std::tie(model, loader, optimizer) =
        std::tie(prepared.model, prepared.loader, prepared.optimizer);
  }

  void train() const {
    for (auto& batch : loader) {
      optimizer.zero_grad();
      default_loss(model->forward(batch.data), batch.target).backward();
      optimizer.step();
    }
  }

  void accumulate(int steps) const {
    optimizer.zero_grad();
    Accumulator accumulator(optimizer, {.steps = steps, .max_grad_norm = 0.1});
    for (auto& batch : loader) {
      accumulator.backward(default_loss(model(batch.data), batch.target) / steps);
    }
    accumulator.finish();
  }

  std::shared_ptr<Net> net;
  std::unique_ptr<optim::Optimizer> plain;
  Model model;
  Loader loader;
  Optimizer optimizer;
};

void check_matches(const Run& spread, const Run& alone, double tolerance = 1e-5) {
  const GatheredState whole(spread.model);
  CHECK(distance(spread.model, alone.model) < tolerance);
  CHECK(distance(alone.model, std::make_shared<Net>()) > 1e-3);
}

bool is_same_everywhere(const std::string& text) {
  return std::ranges::count(Group::world().peers().all_gather(text), text) == world_size();
}

std::atomic<int> all_reduces;

/// Those that `work` starts.
int count_all_reduces(const std::function<void()>& work) {
  all_reduces = 0;
  const auto observer = at::addGlobalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        all_reduces += std::string_view(call.name()) == "c10d::allreduce_" ? 1 : 0;
        return nullptr;
      }));
  work();
  at::removeCallback(observer);
  return all_reduces;
}

}  // namespace

TEST_CASE_METHOD(Sandbox, "an unchanged loop matches one process on the joined batch", "[ranks]") {
  REQUIRE(world_size() > 1);
  const Run alone(5);
  Run spread(5, sgd, /*seed=*/rank());
  spread.spread({.fsdp = GENERATE(false, true)});
  alone.train();
  spread.train();
  check_matches(spread, alone);
}

TEST_CASE_METHOD(Sandbox, "an optimizer's groups and state are sharded with the model", "[ranks]") {
  const auto adamw = [](std::vector<torch::Tensor> all) {
    const std::vector<optim::OptimizerParamGroup> groups = {
        {{all.begin(), all.begin() + 5}, std::make_unique<optim::AdamWOptions>(0.02)},
        {{all.begin() + 5, all.end()}}};
    return std::make_unique<optim::AdamW>(groups, optim::AdamWOptions(0.003).amsgrad(true));
  };
  const std::vector<MakeOptimizer> makers = {
      adamw, sgd,
      [](const auto& all) {
        return std::make_unique<optim::Adagrad>(all, optim::AdagradOptions(0.01).eps(1e-4));
      },
      [](const auto& all) {
        return std::make_unique<optim::RMSprop>(
            all, optim::RMSpropOptions(1e-3).eps(1e-4).momentum(0.5));
      }};
  const auto kind = GENERATE(0, 1, 2, 3);
  const Run alone(3, makers[kind]);
  Run spread(3, makers[kind]);
  alone.train();
  spread.train();
  spread.spread({.fsdp = true});
  spread.optimizer = spread.optimizer.with({.fused_optimizer = kind == 0});
  alone.train();
  spread.train();
  check_matches(spread, alone, 1e-4);
  CHECK(spread.net->table.numel() == (77 + world_size() - 1) / world_size());
}

TEST_CASE_METHOD(Sandbox, "accumulation with clipping and a remainder", "[ranks]") {
  const Run alone(10);
  Run spread(10);
  const auto kind = GENERATE(0, 1, 2);
  spread.spread({.fsdp = kind == 1, .find_unused_parameters = kind == 2});
  for (const auto* run : {&alone, &std::as_const(spread)}) {
    run->accumulate(4);
    run->train();
  }
  check_matches(spread, alone);
}

TEST_CASE_METHOD(Sandbox, "8 micro-batches in steps of 4 take 2 all-reduces", "[ranks]") {
  Run run(8);
  run.spread({});
  CHECK(count_all_reduces([&] { run.accumulate(4); }) == 2);
  const NoSync deferred(run.model);
  CHECK(count_all_reduces([&] { run.model(run.loader.example(4).data).sum().backward(); }) == 0);
  CHECK(count_all_reduces([&] { run.optimizer.step(); }) == 1);
}

TEST_CASE_METHOD(Sandbox, "buckets are sent while backward still runs", "[ranks]") {
  nn::Sequential net(nn::Linear(32, 32), nn::Linear(32, 32), nn::Linear(32, 32), nn::Linear(32, 1));
  const auto parallel = std::make_shared<DataParallel>(net.ptr(), Group::world(),
                                                       DataParallelOptions{.bucket_bytes = 1024});
  int sent_before_the_first_layer = 0;
  net->parameters().front().register_hook(
      [&](const auto&) { sent_before_the_first_layer = all_reduces; });
  const auto loss = Model(net).with(parallel)(torch::ones({2, 32})).sum();
  CHECK(count_all_reduces([&] { loss.backward(); }) == 4);
  CHECK(sent_before_the_first_layer >= 2);
}

TEST_CASE_METHOD(Sandbox, "parameters that a pass leaves out", "[ranks]") {
  Run alone(3);
  Run spread(3);
  alone.net->skipped = spread.net->skipped = 2;
  SECTION("stay as they are") {
    const bool fsdp = GENERATE(false, true);
    spread.spread({.fsdp = fsdp, .find_unused_parameters = !fsdp});
    alone.train();
    spread.train();
    check_matches(spread, alone);
  }
  SECTION("may differ between the ranks of DDP") {
    spread.net->skipped = rank();
    spread.spread({.find_unused_parameters = true});
    spread.train();
    CHECK(is_same_everywhere(
        c10::str(torch::nn::utils::parameters_to_vector(spread.model.parameters()))));
  }
  SECTION("are an error before any step, unless DDP was told") {
    spread.spread({});
    CHECK_THROWS_WITH(spread.train(), has("find_unused_parameters"));
    CHECK(distance(spread.model, alone.model) == 0);
  }
}

TEST_CASE_METHOD(Sandbox, "one loss may come from several forward passes", "[ranks]") {
  const Run alone(1);
  Run spread(1);
  spread.spread({.fsdp = GENERATE(false, true)});
  for (const auto* run : {&alone, &std::as_const(spread)}) {
    const auto batch = *run->loader.begin();
    run->model(batch.data);  // And one may be dropped.
    (run->model(batch.data) * run->model(batch.data.flip(1)).relu_()).mean().backward();
    run->optimizer.step();
  }
  check_matches(spread, alone);
}

TEST_CASE_METHOD(Sandbox, "DDP averages what goes around it, and what is unfrozen later",
                 "[ranks]") {
  Run alone(4);
  Run spread(4);
  spread.spread({});
  const auto prepared = std::exchange(spread.model, spread.net);
  for (auto* run : {&alone, &spread}) {
    run->train();
    run->accumulate(3);
    run->net->shift.requires_grad_();
  }
  spread.model = prepared;
  alone.train();
  spread.train();
  check_matches(spread, alone);
}

TEST_CASE_METHOD(Sandbox, "DDP follows casts and new parameters", "[ranks]") {
  Run alone(2);
  Run spread(2);
  spread.spread({});
  const auto kind = GENERATE(0, 1, 2);
  for (auto* run : {&alone, &spread}) {
    run->train();
    if (kind < 2) {
      run->net->to(torch::kDouble);
      run->net->to(kind == 0 ? torch::kDouble : torch::kFloat);
    } else {
      torch::manual_seed(run == &spread ? rank() : 0);
      run->net->blocks[3] = run->net->replace_module("block3", nn::Sequential(nn::Linear(7, 7)));
    }
    optim::SGD fresh(run->net->parameters(), 0.1);
    for (auto& batch : run->loader) {
      fresh.zero_grad();
      default_loss(run->model(batch.data), batch.target).backward();
      fresh.step();
    }
  }
  CHECK(distance(spread.model, alone.model) < 1e-5);
}

TEST_CASE_METHOD(Sandbox, "a gradient that the program keeps is not overwritten", "[ranks]") {
  Run run(3);
  run.spread({});
  run.train();
  const auto kept = run.net->table.grad();
  const auto values = kept.clone();
  run.train();
  CHECK(kept.equal(values));
}

TEST_CASE_METHOD(Sandbox, "copies that drift apart are an error on every rank", "[ranks]") {
  Run run(30);
  run.spread({});
  const auto table = run.net->table;
  SECTION("after an edit on one rank") {
    table.variable_data()[0][0] += 1e-3 * rank();
    CHECK_THROWS_WITH(run.train(), has("table differs between rank 0 and rank 1"));
  }
  SECTION("after steps from autograd::grad") {
    const auto train = [&] {
      for (auto& batch : run.loader) {
        const auto loss = default_loss(run.model(batch.data), batch.target);
        table.variable_data().sub_(torch::autograd::grad({loss}, {table})[0], 0.1);
      }
    };
    CHECK_THROWS_WITH(train(), has("passes whose gradients were not averaged"));
  }
}

TEST_CASE_METHOD(Sandbox, "a sharded model may keep a second output, but not take other branches",
                 "[ranks]") {
  nn::Sequential heads(nn::Linear(3, 3), nn::Linear(3, 3), nn::Linear(3, 3));
  optim::SGD plain(heads->parameters(), 1);
  const auto weight = heads->parameters()[2].detach().clone();
  torch::Tensor second;
  std::size_t branch = 1;
  const Model both(heads.ptr(), [&](const torch::Tensor& input) {
    auto first = heads->at<nn::LinearImpl>(0).forward(input);
    second = heads->at<nn::LinearImpl>(branch).forward(first);
    return first;
  });
  const auto model = prepare(both, Batch{}, plain, {.fsdp = true}).model;
  const auto first = model(torch::ones({1, 3}));
  (first + second).sum().backward();
  CHECK(heads->parameters()[1].grad()[0].item<double>() ==
        Approx(1 + weight.sum(0)[std::int64_t{rank()} * ((2 + world_size()) / world_size())]
                       .item<double>()));
  branch = rank() == 0 ? 1 : 2;
  {
    const torch::NoGradGuard no_grad;
    CHECK_THROWS_WITH(model(torch::ones({1, 3})), has("used different parameters"));
  }
  CHECK_THROWS_WITH(model(torch::ones({1, 3})), has("used different parameters"));
  branch = 1;
  heads->push_back(nn::Linear(3, 3));
  CHECK_THROWS_WITH(model(torch::ones({1, 3})), has("3.weight was added or replaced"));
}

TEST_CASE_METHOD(Sandbox, "what a sharded weight cannot do is reported", "[ranks]") {
  Run run(1);
  run.spread({.fsdp = true});
  const ScopedVariable loud("AUTOTRAINER_LOG_LEVEL", "warning");
  std::string said;
  run.model.parallel()->log_to(log_into(said, /*verbose=*/false));
  run.train();
  CHECK(said.empty());
  run.net->after_block = [&] { run.net->shift.variable_data().clamp_(-1, 1); };
  const auto loss = run.model(run.loader.example(4).data).sum();
  CHECK_THAT(said, has("changes a sharded weight in place"));
  CHECK_THROWS((loss + run.net->table.square().sum()).backward());
}

TEST_CASE_METHOD(Sandbox, "few of a sharded model's weights are in memory at once", "[ranks]") {
  Run run(1);
  run.spread({.fsdp = true});
  double most = 0;
  run.net->after_block = [&] {
    double present = 0;
    double all = 0;
    for (const auto& parameter : run.model.parameters()) {
      all += static_cast<double>(parameter.numel());
      present += parameter.storage().data() != nullptr ? static_cast<double>(parameter.numel()) : 0;
    }
    most = std::max(most, present / all);
  };
  run.train();
  CHECK(most > 0);
  CHECK(most < 0.3);
}

TEST_CASE_METHOD(Sandbox, "a sharded model survives errors in either pass", "[ranks]") {
  const Run alone(2);
  Run spread(2);
  spread.spread({.fsdp = true});
  const auto fail = [](auto&&...) { throw std::runtime_error("on purpose"); };
  spread.net->after_block = fail;
  CHECK_THROWS_WITH(spread.train(), has("on purpose"));
  spread.net->after_block = [] {};
  const auto hook = spread.net->table.register_hook(std::function<void(torch::Tensor)>(fail));
  CHECK_THROWS_WITH(spread.train(), has("on purpose"));
  spread.net->table.remove_hook(hook);
  alone.train();
  spread.train();
  check_matches(spread, alone);
}

TEST_CASE_METHOD(Sandbox, "an overflow in one shard stops the step on every rank", "[ranks]") {
  Run run(1);
  run.spread({.fsdp = true});
  GradScaler scaler({.enabled = true, .init_scale = 8});
  compute_gradients(run.model, {}, run.loader.example(4), scaler);
  run.net->table.grad()[0] = rank() == 1 ? INFINITY : 0;
  CHECK_FALSE(scaler.step(run.optimizer));
  scaler.update();
  CHECK(scaler.get_scale() == 4);
}

TEST_CASE_METHOD(Sandbox, "a gathered state is saved, and resumed alone or sharded", "[ranks]") {
  const std::filesystem::path folder = Group::world().peers().all_gather(cache.path).front();
  Run first(3);
  first.spread({.fsdp = true});
  first.train();
  save0(first.model, folder / "model.pt");
  if (const GatheredState whole(first.model, first.optimizer); is_main()) {
    torch::save(*first.plain, folder / "optimizer.pt");
  }
  barrier();
  Run alone(3, sgd, 1);
  Run resumed(3, sgd, 2);
  resumed.spread({.fsdp = true});
  for (auto* run : {&alone, &resumed}) {
    const GatheredState whole(run->model, run->optimizer);
    torch::load(run->net, folder / "model.pt");
    torch::load(*run->plain, folder / "optimizer.pt");
  }
  for (const auto* run : {&first, &alone, &resumed}) {
    run->train();
  }
  check_matches(first, alone);
  check_matches(resumed, alone);
  CHECK(state_dict(first.model).front().second.allclose(alone.net->table, 0, 1e-5));
}

TEST_CASE_METHOD(Sandbox, "101 rows are scored once each, with rank 0's buffers", "[ranks]") {
  auto reference = conv_net();
  const auto [inputs, targets] = images(101);
  const TensorLoader whole(inputs, targets, {.batch_size = GENERATE(8, 200), .shuffle = true});
  auto net = conv_net();
  optim::SGD plain(net->parameters(), 0.1);
  const auto [model, loader, optimizer] =
      prepare(net, whole, plain, {.fsdp = GENERATE(false, true)});
  net->buffers().front().fill_(rank());
  for (const auto metric : {Metric::loss, Metric::accuracy, Metric::f1, Metric::auc}) {
    CHECK(evaluate(model, loader, metric) == Approx(evaluate(reference, whole, metric)));
  }
  const c10::InferenceMode inference;
  CHECK(evaluate(model, whole) == Approx(evaluate(reference, whole)));
}

TEST_CASE_METHOD(Sandbox, "DDP's buffers follow rank 0's", "[ranks]") {
  auto net = conv_net();
  optim::SGD plain(net->parameters(), 0.1);
  const auto batch = images(4);
  const auto [model, optimizer] = prepare(net, batch, plain);
  net->buffers().front().fill_(rank());
  (model(batch.data) + model(batch.data + rank())).sum().backward();
  optimizer.step();
  const torch::NoGradGuard no_grad;
  const auto evaluating = eval_mode(model);
  model(batch.data);
  CHECK(is_same_everywhere(c10::str(net->buffers().front())));
}

TEST_CASE_METHOD(Sandbox, "a sparse embedding trains under DDP", "[ranks]") {
  nn::Embedding table(nn::EmbeddingOptions(5, 1).sparse(true));
  optim::SGD plain(table->parameters(), 1);
  const auto [model, optimizer] = prepare(table, Batch{}, plain);
  model(torch::full({1}, rank(), torch::kLong)).sum().backward();
  CHECK(table->weight.grad().to_dense()[1].item<double>() == Approx(1.0 / world_size()));
}

TEST_CASE_METHOD(Sandbox, "the ranks measure together and choose alike", "[ranks]") {
  const Run alone(4);
  Run spread(4);
  spread.spread({.amp = false, .autotune = true, .budget = 4, .fsdp = GENERATE(false, true)});
  CHECK(is_same_everywhere(last_report().to_json()));
  alone.train();
  spread.train();
  check_matches(spread, alone);
}

TEST_CASE_METHOD(Sandbox, "what cannot be spread is refused on every rank", "[ranks]") {
  nn::Linear differing(2, 1 + rank());
  optim::SGD plain(differing->parameters(), 1);
  CHECK_THROWS_WITH(prepare(differing, Batch{}, plain), has("rank 1 has weight [2, 2]"));
  optim::LBFGS lbfgs(differing->parameters());
  CHECK_THROWS_WITH(prepare(differing, Batch{}, lbfgs, {.fsdp = true}),
                    has("each element by itself"));
  CHECK_THROWS_WITH(prepare(differing, tokens(10 + rank(), 2), plain), has("differ in length"));
}

// It cannot be undone, and so has a process of its own.
TEST_CASE("the program's own group becomes the world", "[.adopt]") {
  Group::adopt(c10::make_intrusive<c10d::ProcessGroup>(1, 4));
  CHECK((Group::world().rank() == 1 && rank() == 1 && world_size() == 4));
}
