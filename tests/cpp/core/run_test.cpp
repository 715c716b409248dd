// Tests the sequence of a run, with hooks that train nothing and note what they are asked.

#include "run/run.h"

#include <cmath>
#include <csignal>
#include <thread>

#include "autotrainer/run/halving.h"
#include "base/files.h"
#include "catch.h"
#include "run/run_files.h"
#include "run/run_lock.h"
#include "support.h"

using namespace autotrainer;

namespace {

/// A model of one step an epoch, whose losses are given.
class ScriptedModel final : public RunHooks, public SearchHooks, public RunLearner {
 public:
  std::vector<double> losses = {3, 2, 1};
  std::string calls;
  std::function<void()> in_training = [] {};

  Identity identity() override { return {{"model", "scripted"}, {"optimizer", "none"}}; }
  std::string digest_weights() override { return "0"; }
  std::map<std::string, std::string> environment() override { return environment_of({}); }
  RunLearner& make_learner(const Recipe& /*recipe*/,
                           const std::optional<Settings>& settings) override {
    calls += settings ? "prepare-as-before " : "prepare ";
    in_training();
    return *this;
  }
  void require_finite_data() override { calls += "check-data "; }
  void use_best_weights() override { calls += "best "; }
  void save_weights(const std::filesystem::path& path) override {
    calls += "save ";
    write_file(path, "weights");
  }

  Problem problem() override { return {.batch_size = 32}; }
  std::string metric_name() override { return "loss"; }
  Checkpoints::Write collect_initial_weights(const std::filesystem::path& shards) override {
    return collect(shards);
  }
  void load_initial_weights(const Saved& /*saved*/) override { calls += "load-initial "; }
  Params search(const std::filesystem::path& journal) override {
    calls += "search(" + journal.filename().string() + ") ";
    return {{"lr", 0.5}};
  }
  void load_search(const std::filesystem::path& /*journal*/) override { calls += "load-search "; }

  void begin_epoch(int epoch, std::int64_t /*skip*/) override { next_ = losses.at(epoch); }
  bool step(double /*lr_factor*/) override {
    if (next_) {
      taken_.push_back(*next_);
    }
    return std::exchange(next_, {}).has_value();
  }
  std::vector<double> take_losses() override { return std::exchange(taken_, {}); }
  bool has_finite_weights() override { return true; }
  std::optional<double> validate() override { return {}; }
  void keep_best() override {}
  Checkpoints::Write collect(const std::filesystem::path& /*shards*/) override {
    return [](const std::filesystem::path& file) { write_file(file, "state"); };
  }
  std::int64_t batches_per_epoch() override { return 1; }
  bool resume(const Saved& /*saved*/) override {
    calls += "resume ";
    return true;
  }

 private:
  std::optional<double> next_;
  std::vector<double> taken_;
};

std::string calls_of_fit(const RunOptions& options, ScriptedModel model = {}) {
  Run({.epochs = 3}, options, Log(false)).fit(model, model, {});
  return model.calls;
}

bool is_watching_signals() {
  struct sigaction action{};
  ::sigaction(SIGUSR2, nullptr, &action);
  return action.sa_handler != SIG_DFL;
}

}  // namespace

TEST_CASE("a fit searches once, and each later call goes on from its checkpoint") {
  const TempFolder folder;
  const RunOptions options{.save_path = folder.path / "net.pt", .checkpoint = folder.path / "ckpt"};
  ScriptedModel failing;
  failing.in_training = [] { throw std::runtime_error("crash"); };
  CHECK_THROWS(calls_of_fit(options, failing));
  CHECK(calls_of_fit(options) == "load-initial search(ckpt.study) prepare best save ");
  CHECK(calls_of_fit(options) == "load-search prepare resume best save ");
  CHECK(read_card(folder.path / "net.card.json").losses == failing.losses);
}

TEST_CASE("a run refuses a path that it could not write, before any work") {
  const TempFolder folder;
  const auto file = folder.path / "file";
  write_file(file, "");
  CHECK_THROWS_WITH(Run({}, {.save_path = folder.path}, Log()), has("No file can be written"));
  CHECK_THROWS_WITH(Run({}, {.card = file / "card"}, Log()), has("No file can be written"));
  CHECK_THROWS_WITH(Run({}, {.checkpoint = file, .card = file}, Log()), has("a file of its own"));
  CHECK_NOTHROW(Run({}, {.save_path = folder.path / "new/net.pt"}, Log()));
  CHECK_NOTHROW(Run({}, {.save_path = folder.path, .rank = 1}, Log()));
}

TEST_CASE("a run refuses two names for one file, also through a link to a file yet to come") {
  const TempFolder folder;
  const auto file = folder.path / "file";
  const auto link = folder.path / "link";
  std::filesystem::create_symlink("file", link);
  for (const auto& options :
       {RunOptions{.save_path = link, .checkpoint = file},
        RunOptions{.checkpoint = file, .card = link},
        RunOptions{.checkpoint = link, .journal = file, .has_journal = true},
        RunOptions{.save_path = folder.path / "file.study", .checkpoint = file}}) {
    CHECK_THROWS_WITH(Run({}, options, Log()), has("would collide"));
  }
}

TEST_CASE("a fit holds its checkpoint until it ends") {
  const TempFolder folder;
  const RunOptions options{.checkpoint = folder.path / "ckpt"};
  ScriptedModel first;
  first.in_training = [&] {
    CHECK_THROWS_WITH(calls_of_fit(options), has("ckpt is in use by another job"));
  };
  CHECK_THAT(calls_of_fit(options, first), has("prepare"));
  CHECK_NOTHROW(RunLock(options.checkpoint, {}, Log()));
}

TEST_CASE("a folder that another rank is just making is not taken for the checkpoint") {
  const TempFolder folder;
  const auto path = folder.path / "lr0.01";
  const std::jthread other_rank([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::filesystem::create_directory(path);
      std::filesystem::remove(path);
    }
  });
  const TrainConfig config{.resume_from = path.string()};
  for (int attempt = 0; attempt < 2000; ++attempt) {
    REQUIRE_THROWS_WITH(RunFiles(config, {}, {}, Log(false)), has("lr0.01/run.ckpt. Correct"));
  }
}

TEST_CASE("a torn journal keeps the trials before the tear") {
  const TempFolder folder;
  const HalvingOptions options{.trials = 4,
                               .space = Space{{"lr", loguniform(1e-3, 1)}},
                               .problem = {.batch_size = 32},
                               .journal = folder.path / "journal"};
  int runs = 0;
  const auto trial = [&](const Params& params, const std::function<bool(int, double)>& at_rung) {
    ++runs;
    at_rung(kRungs, std::get<double>(params.at("lr")));
  };
  const auto best = search_by_halving(trial, options, {}, Log(false)).best_score();
  const auto text = read_file(options.journal).value_or("");
  const auto last = text.rfind("params");
  for (const auto& torn : {text.substr(0, last), text.substr(0, last) + text.substr(last + 9)}) {
    write_file(options.journal, torn);
    std::string said;
    runs = 0;
    CHECK(search_by_halving(trial, options, {}, log_into(said)).best_score() == best);
    CHECK(runs == 1);
    CHECK_THAT(said, has("journal is damaged after 3 trials"));
  }
}

TEST_CASE("only a fit with a sound epoch survives a divergence") {
  ScriptedModel model;
  model.losses = {1, NAN};
  CHECK(calls_of_fit({}, model) == "search() prepare check-data best ");
  CHECK_THROWS_WITH(Run({}, {}, Log(false)).train(model, {.epochs = 2}, {}), has("too high"));
  CHECK(model.calls == "prepare best check-data ");
  model.losses = {NAN};
  CHECK_THROWS_AS(calls_of_fit({}, model), NotFinite);
}

TEST_CASE("training that cannot save itself does not swallow a signal") {
  const TempFolder folder;
  ScriptedModel model;
  bool watched = false;
  model.in_training = [&] { watched = is_watching_signals(); };
  calls_of_fit({.checkpoint = folder.path / "ckpt"}, model);
  CHECK(watched);
  calls_of_fit({.has_journal = true}, model);
  CHECK_FALSE(watched);
}

TEST_CASE("a replay takes the card's recipe and settings, and searches nothing") {
  const TempFolder folder;
  calls_of_fit({.card = folder.path / "card"});
  ReplayRequest request{.card = read_card(folder.path / "card"), .given = {"model"}};
  ScriptedModel model;
  Run replay(request, Log(false), false);
  replay.fit(model, model, {});
  CHECK(model.calls == "prepare-as-before best ");
  CHECK(replay.compare_with_original().exact);
  request.card.loss = Card::kFunction;
  CHECK_THROWS_WITH(Run(request, Log(false), false), has("its own loss"));
}
