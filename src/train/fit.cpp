// `tune`, `fit`, `replay` and `find_lr` for C++ models: the search, and the hooks that Run calls.

#include "autotrainer/train/fit.h"

#include "autotrainer/train/ranks.h"
#include "base/errors.h"
#include "run/run.h"
#include "run/run_lock.h"
#include "run/trial.h"
#include "train/setup.h"
#include "train/trainable_hooks.h"
#include "train/undo.h"

namespace autotrainer {
namespace {

/// Joins the other ranks, and gives each of them rank 0's weights.
Peers join_with_same_weights(const Model& model) {
  const auto group = join_and_place(model);
  group.broadcast(model.state());
  return group.peers();
}

Study search_recipes(const Trainable& trainable, const TuneOptions& options, const Peers& peers,
                     const Log& log) {
  const auto& model = trainable.model();
  const auto run = [&](const Params& params, const std::function<bool(int, double)>& at_rung) {
    const Undo undo(model);
    const auto recipe = recipe_for(params, trainable.problem(), options.epochs_per_trial);
    const RecipeOptimizer owner(model, recipe);
    ModuleLearner learner(
        {.model = model, .loader = trainable.training(recipe), .optimizer = owner.handle()},
        trainable.learner_options(recipe));
    train_trial(learner, recipe,
                {.at_rung = at_rung,
                 .should_stop = [&] { return !options.journal.empty() && preempt::preempted(); },
                 .require_finite_data = [&] { trainable.require_finite_data(); }});
  };
  const auto metric = name_of_metric(options.metric);
  auto study =
      search_by_halving(run,
                        {.trials = options.trials,
                         .space = options.space,
                         .problem = trainable.problem(),
                         .found_lr = [&] { return trainable.find_lr(OptimizerKind::adamw, {}).lr; },
                         .direction = direction_of(metric),
                         .seed = options.seed,
                         .journal = options.journal,
                         .identity = options.journal.empty() ? Identity() : trainable.identity()},
                        peers, log);
  announce_best(metric, study.best_score(), study.best_params(), log);
  return study;
}

/// Searches and trains on the program's own model. Unless the run gets as far as
/// `use_best_weights`, the model is put back as it was.
class FitHooks final : public TrainableHooks, public SearchHooks {
 public:
  FitHooks(const Trainable& trainable, TuneOptions options, const Card& card, Peers peers)
      : TrainableHooks(trainable),
        model_(trainable.model()),
        options_(std::move(options)),
        card_(card),
        peers_(std::move(peers)),
        log_(log_of_rank(peers_.rank, options_.verbose)),
        undo_(std::in_place, model_) {}

  const Study& study() const { return study_; }

  Problem problem() override { return trainable().problem(); }
  std::string metric_name() override { return name_of_metric(options_.metric); }

  Checkpoints::Write collect_initial_weights(const std::filesystem::path& /*shards*/) override {
    return writer_of(weights_of(model_, "model/"));
  }
  void load_initial_weights(const Saved& saved) override {
    load_weights(model_, read_tensors(saved), "model/");
  }

  Params search(const std::filesystem::path& journal) override {
    options_.journal = options_.journal.empty() ? journal : options_.journal;
    study_ = search_recipes(trainable(), options_, peers_, log_);
    return study_.best_params();
  }
  void load_search(const std::filesystem::path& journal) override {
    options_.trials = 1;  // The journal has that many, and a Study must not be empty if it is lost.
    search(journal);
  }

  RunLearner& make_learner(const Recipe& recipe, const std::optional<Settings>& settings) override {
    const auto optimizer = optimizer_.emplace(model_, recipe).handle();
    const auto loader = trainable().training_without_lone_samples(recipe);
    auto learning = monitored_learning(recipe);
    learning.autocast = true;
    learning.monitor->read_rate_from([lr = recipe.lr] { return lr; });
    const PrepareOptions options{.loss = learning.loss,
                                 .autotune = card_.autotuned,
                                 .find_unused_parameters = card_.config.find_unused_parameters,
                                 .verbose = options_.verbose};
    auto parts = settings ? prepare_with(model_, loader, optimizer, options, *settings)
                          : prepare(model_, loader, optimizer, options);
    parts.optimizer = parts.optimizer.fused_if_possible();
    announce(Shortcuts{.fused_optimizer = parts.optimizer.is_fused()}, log_);
    learner_ = std::make_unique<ModuleLearner>(std::move(parts), learning);
    return *learner_;
  }

  void use_best_weights() override {
    const auto best = learner_->best();
    learner_.reset();
    undo_.reset();
    load_weights(model_, best, "best/");
  }
  void save_weights(const std::filesystem::path& path) override { save0(model_, path); }

 private:
  const Model& model_;
  TuneOptions options_;
  const Card& card_;
  Peers peers_;
  Log log_;
  Study study_;
  std::optional<Undo> undo_;
  std::optional<RecipeOptimizer> optimizer_;
  std::unique_ptr<ModuleLearner> learner_;
};

Card card_of(const FitOptions& options) {
  const auto metric = name_of_metric(options.search.metric);
  return {.seed = options.search.seed,
          .epochs = options.epochs,
          .patience = options.patience,
          .min_delta = options.min_delta,
          .loss = options.search.loss ? Card::kFunction : "",
          .metric = metric,
          .direction = std::string(name_of(direction_of(metric))),
          .lr_scaling = options.search.lr_scaling,
          .autotuned = options.autotune,
          .config = {.find_unused_parameters = options.find_unused_parameters}};
}

}  // namespace

Study tune(const Model& model, const Loader& training, const Loader& validation,
           const TuneOptions& options) {
  check_search(options.trials, options.epochs_per_trial);
  std::optional<preempt::Watch> watch;
  if (!options.journal.empty()) {
    watch.emplace();
  }
  const auto peers = join_with_same_weights(model);
  const auto log = log_of_rank(peers.rank, options.verbose);
  const RunLock lock(options.journal, peers, log);
  return search_recipes(Trainable(model, training, validation, options, log), options, peers, log);
}

Fitted fit(const Model& model, const Loader& training, const Loader& validation,
           const FitOptions& options) {
  check_search(options.search.trials, options.search.epochs_per_trial);
  const auto log = log_of_rank(rank(), options.search.verbose);
  Run run(card_of(options),
          {.save_path = options.save_path,
           .checkpoint = options.checkpoint,
           .card = options.card,
           .journal = options.search.journal,
           .has_journal = !options.search.journal.empty(),
           .rank = rank(),
           .progress_bar = options.search.verbose},
          log);
  const auto peers = join_with_same_weights(model);
  const Trainable trainable(model, training, validation, options.search, log);
  FitHooks hooks(trainable, options.search, run.card(), peers);
  const auto position = run.fit(hooks, hooks, peers);
  Fitted fitted{.study = hooks.study(), .params = run.card().recipe, .position = position};
  if (options.test) {
    fitted.test_score = trainable.score(model, *options.test);
  }
  return fitted;
}

Reproduction replay(const std::filesystem::path& card, const Model& model, const Loader& training,
                    const Loader& validation, const Loss& loss) {
  ReplayRequest request{.card = read_card(card), .given = {"model"}};
  const auto& stored = request.card;
  require(stored.source == "fit", card.string() + " was not written by fit. Give one that was.");
  if (loss) {
    request.given.insert("loss");
  }
  const auto log = log_of_rank(rank(), true);
  Run run(request, log, /*progress_bar=*/true);
  const TuneOptions options{.loss = loss,
                            .metric = parse_metric(stored.metric),
                            .seed = stored.seed,
                            .lr_scaling = stored.lr_scaling,
                            .sanity = false};
  const auto peers = join_with_same_weights(model);
  const Trainable trainable(model, training, validation, options, log);
  FitHooks hooks(trainable, options, run.card(), peers);
  run.fit(hooks, hooks, peers);
  return run.compare_with_original();
}

FoundRate find_lr(const Model& model, const Loader& loader, const Loss& loss,
                  OptimizerKind optimizer, const RangeOptions& options) {
  return Trainable(model, loader, loader, {.loss = loss, .sanity = false}, Log(false))
      .find_lr(optimizer, options);
}

}  // namespace autotrainer
