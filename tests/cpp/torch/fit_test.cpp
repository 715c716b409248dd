#include <sys/resource.h>

#include <csignal>
#include <random>

#include "base/files.h"
#include "base/text.h"
#include "fixtures.h"

using namespace autotrainer;

TEST_CASE_METHOD(Sandbox, "tune begins with the plain recipe, and leaves the model as it was") {
  Stoppable run;
  const auto untouched = Stoppable().net;
  const auto study = tune(run.model(), run.training, run.validation, {.trials = 10});
  REQUIRE(study.trials.size() == 10);
  CHECK(study.trials[0].complete);
  CHECK(recipe_from(study.trials[0].params, {.batch_size = 12}).lr == Approx(1e-3));
  CHECK(study.best_score() < study.trials[0].scores.back());
  CHECK(std::ranges::count(study.trials, false, &RecipeTrial::complete) > 0);
  CHECK(distance(run.net, untouched) == 0);
}

TEST_CASE_METHOD(Sandbox, "a fit that is signalled at any point resumes to the same bits") {
  std::mt19937 random(GENERATE(1, 2, 3));
  const auto optimizer = GENERATE(as<std::string>(), "", "sgd");
  FitOptions options{.search = {.trials = 4}, .epochs = 6, .patience = {}};
  if (!optimizer.empty()) {
    options.search.space = {{"optimizer", categorical({optimizer})}, {"lr", loguniform(1e-3, 0.1)}};
  }
  Stoppable unbroken;
  options.test = unbroken.validation;
  const auto expected = fit(unbroken.model(), unbroken.training, unbroken.validation, options);
  CHECK(expected.test_score == expected.position.scores.at(expected.position.best_epoch));

  const int in_search = 1 + static_cast<int>(random() % 25);
  for (const int pass : {in_search, unbroken.passes - 20 - static_cast<int>(random() % 20)}) {
    const TempFolder folder;
    options.checkpoint = folder.path / "run.ckpt";
    Stoppable first;
    first.signal_at = pass;
    CHECK_THROWS_AS(fit(first.model(), first.training, first.validation, options), Preempted);
    Stoppable second(/*seed=*/7);
    const auto resumed = fit(second.model(), second.training, second.validation, options);
    CHECK(distance(second.net, unbroken.net) == 0);
    CHECK(resumed.position.losses == expected.position.losses);
    options.search.metric = Metric::f1;
    CHECK_THROWS_WITH(fit(second.model(), second.training, second.validation, options),
                      has("another metric"));
    options.search.metric = Metric::loss;
  }
}

TEST_CASE_METHOD(Sandbox, "a fit refuses to resume on data with one edited sample") {
  const TempFolder folder;
  const FitOptions options{.search = {.trials = 1}, .epochs = 1, .checkpoint = folder.path / "run"};
  Stoppable run;
  fit(run.model(), run.training, run.validation, options);
  for (const int row : {76, 77}) {  // The 64 rows that are described one by one lack either.
    Stoppable edited;
    edited.inputs[row][1] += 0.01;
    CHECK_THROWS_WITH(fit(edited.model(), edited.training, edited.validation, options),
                      has("another training data set"));
  }
}

TEST_CASE_METHOD(Sandbox, "a full disk is reported with the path of the weights") {
  const TempFolder folder;
  rlimit before{};
  ::getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tight{.rlim_cur = 20, .rlim_max = before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  std::string message;
  ::setrlimit(RLIMIT_FSIZE, &tight);
  try {
    save0(Stoppable().model(), folder.path / "net.pt");
  } catch (const std::exception& error) {
    message = error.what();
  }
  ::setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  CHECK_THAT(message, has("File too large"));
  CHECK_THAT(message, has("net.pt"));
}

TEST_CASE_METHOD(Sandbox, "a NaN row is named, and the model keeps its weights") {
  Stoppable run;
  run.inputs[77][1] = NAN;
  CHECK_THROWS_WITH(fit(run.model(), run.training, run.validation, {.search = {.trials = 2}}),
                    has("Sample 77 of the training data"));
  CHECK(distance(run.net, Stoppable().net) == 0);
}

TEST_CASE_METHOD(Sandbox, "a fit refuses a path that it could not write, before it trains") {
  Stoppable run;
  CHECK_THROWS_WITH(fit(run.model(), run.training, run.validation, {.save_path = cache.path}),
                    has("No file can be written"));
  CHECK(run.passes == 0);
}

TEST_CASE_METHOD(Sandbox, "a fit that diverges late returns its curve so far") {
  const FitOptions options{.search = {.trials = 1}, .epochs = 6, .patience = {}};
  Stoppable sound;
  fit(sound.model(), sound.training, sound.validation, options);
  Stoppable run;
  const Model failing(run.net.ptr(), [&, plain = run.model()](const at::Tensor& input) {
    return plain.forward(input) * (run.passes > sound.passes - 15 ? NAN : 1);
  });
  const auto position = fit(failing, run.training, run.validation, options).position;
  CHECK(position.scores.size() == 4);
  CHECK(position.scores.at(position.best_epoch) == evaluate(run.net, run.validation));
}

TEST_CASE_METHOD(Sandbox, "fit leaves the precision that an earlier prepare chose") {
  set_prepared_precision(Precision::fp16);
  Stoppable run;
  fit(run.model(), run.training, run.validation, {.search = {.trials = 1}, .epochs = 1});
  CHECK(prepared_precision() == Precision::fp16);
}

TEST_CASE_METHOD(Sandbox, "what was found is pinned, and the pin is then used") {
  Stoppable run;
  const PinOptions pin{.pin_path = cache.path / "pin.yaml"};
  const Model cramped(run.net.ptr(), [&](const at::Tensor& input) {
    TORCH_CHECK(input.size(0) <= 50, "out of memory");
    return run.net->forward(input);
  });
  const auto batch =
      tune_batch_size(cramped, run.training, {.effective_batch_size = 120, .pin = pin});
  CHECK((batch.device_batch == 40 && batch.accumulate_grad_batches == 3));
  const double rate = tune_learning_rate(run.model(), run.training, {}, pin).learning_rate;
  run.passes = 0;
  CHECK(tune_learning_rate(run.model(), run.training, {}, pin).learning_rate == rate);
  CHECK(run.passes == 0);
  CHECK(distance(run.net, Stoppable().net) == 0);
}

TEST_CASE_METHOD(Sandbox, "the monitors watch a loop") {
  Stoppable run;
  torch::optim::SGD sgd(run.net->parameters(), 1e4);
  TrainingMonitor health;
  BottleneckMonitor bottleneck({.warmup = 1});
  ThroughputMonitor throughput({.batch_size = 12, .window = {.warmup = 1}});
  SummaryTracker summary({.batch_size = 12});
  for (int epoch = 0; epoch < 4; ++epoch) {
    for (auto& batch : run.training) {
      {
        const auto step = bottleneck.step_time();
        summary.step(train_step(run.net, {}, batch, sgd, {.monitor = &health}));
      }
      bottleneck.tick();
      throughput.tick();
    }
  }
  CHECK_THAT(health.diagnostics().at(0), has("triage: the loss is"));
  CHECK(bottleneck.stats().step_time > 0);
  CHECK(throughput.stats().samples_per_sec > 0);
  CHECK_THAT(summary.report(), has("steps            : 40"));
}

// Run by python/test_resume.py, in processes of their own. The folder is the working one.
TEST_CASE_METHOD(Sandbox, "a fit that may be killed", "[.killed]") {
  Stoppable run;
  run.signal = SIGKILL;
  run.signal_at = Environment::current().integer("KILL_AT", 0).value_or(0);
  fit(run.model(), run.training, run.validation,
      {.search = {.trials = 4}, .epochs = 8, .patience = {}, .checkpoint = "run.ckpt"});
  std::string bits = std::to_string(run.passes) + "\n";
  for (const auto& tensor : run.model().state()) {
    bits += digest({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
  }
  write_file("result", bits);
  CHECK(run.passes > 0);
}
