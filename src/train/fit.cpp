#include "autotrainer/train/fit.h"

#include "autotrainer/train/monitor.h"
#include "autotrainer/train/ranks.h"
#include "base/errors.h"
#include "run/run_files.h"
#include "search/prepare_record.h"
#include "speed/process_settings.h"
#include "speed/snapshot.h"
#include "train/setup.h"
#include "train/trainable.h"
#include "train/undo.h"

namespace autotrainer {
namespace {

Group set_up(const Model& model) {
  auto group = join_and_place(model);
  group.broadcast(model.state());
  return group;
}

Study search(const Model& model, const Trainable& trainable, const TuneOptions& options,
             const Peers& peers, const Log& log) {
  const auto run = [&](const Params& params, const std::function<bool(int, double)>& at_rung) {
    const Undo undo(model);
    auto recipe = recipe_from(params, trainable.problem());
    recipe.epochs = recipe.epochs > 0 ? recipe.epochs : options.epochs_per_trial;
    const RecipeOptimizer owner(model, recipe);
    const auto loader = trainable.training(recipe);
    ModuleLearner learner({.model = model, .loader = loader, .optimizer = owner.handle()},
                          trainable.learner_options(recipe));
    auto loop = trainable.loop(recipe, loader);
    loop.at_rung = at_rung;
    loop.should_stop = [&] { return !options.journal.empty() && preempt::preempted(); };
    trainable.run(learner, loop, {}, {}, Log(false));
  };
  return search_by_halving(
      run,
      {.trials = options.trials,
       .space = options.space,
       .problem = trainable.problem(),
       .found_lr = [&] { return trainable.find_lr(OptimizerKind::adamw, {}).lr; },
       .direction = trainable.loop({}, trainable.training({})).direction,
       .seed = options.seed,
       .journal = options.journal,
       .identity = options.journal.empty() ? Identity() : trainable.identity()},
      peers, log);
}

/// Beside its card, what a run of the winner begins with.
struct Start {
  Position position = {};
  Checkpoints* checkpoints = nullptr;
  const TensorsByName* tensors = nullptr;  ///< Of a run that is resumed.
  std::optional<Settings> settings = {};   ///< Of a run that is replayed.
  bool verbose = true;
};

Prepared prepare_winner(const Model& model, const Loader& loader, const Optimizer& optimizer,
                        const Loss& loss, const Card& card, const Start& start) {
  const PrepareOptions options{.loss = loss,
                               .autotune = card.autotuned,
                               .find_unused_parameters = card.config.find_unused_parameters,
                               .verbose = start.verbose};
  auto parts = start.settings ? prepare_with(model, loader, optimizer, options, *start.settings)
                              : prepare(model, loader, optimizer, options);
  parts.optimizer = parts.optimizer.fused_if_possible();
  announce(Shortcuts{.fused_optimizer = parts.optimizer.is_fused()},
           log_of_rank(rank(), start.verbose));
  return parts;
}

/// Returns the best epoch's weights. The card gets the settings and the curve.
TensorsByName train_winner(const Model& model, const Trainable& trainable, Card& card,
                           Start& start) {
  const auto peers = Group::world().peers();
  const auto log = log_of_rank(peers.rank, start.verbose);
  auto recipe = recipe_from(card.recipe, trainable.problem(), peers.size);
  recipe.epochs = recipe.epochs > 0 ? recipe.epochs : card.epochs;
  const RecipeOptimizer owner(model, recipe);
  TrainingMonitor monitor({}, log_of_rank(peers.rank, false));
  auto learning = trainable.learner_options(recipe);
  learning.monitor = &monitor;
  learning.autocast = true;
  const auto loader = trainable.training_without_lone_samples(recipe);
  auto prepared = prepare_winner(model, loader, owner.handle(), learning.loss, card, start);
  card.settings = prepare_record().settings;
  auto loop = trainable.loop(recipe, prepared.loader);
  loop.params = card.recipe;
  loop.patience = card.patience;
  loop.min_delta = card.min_delta;
  loop.checkpoints = start.checkpoints;
  loop.progress_bar = start.verbose;
  loop.after_epoch = [&](const Position& position) {
    start.position = position;  // The result, if a later epoch diverges.
    card.set_curve(position);
  };
  card.set_curve(start.position);
  ModuleLearner learner(std::move(prepared), learning);
  if (start.tensors != nullptr) {
    learner.resume(*start.tensors);
  }
  try {
    start.position = trainable.run(learner, loop, start.position, peers, log);
  } catch (const NotFinite& error) {
    if (learner.best().empty()) {
      throw;
    }
    log.warn(c10::str(error.what(), " The best epoch before that is returned"));
  }
  return learner.best();
}

Card card_of(const Trainable& trainable, const FitOptions& options) {
  auto card = trainable.card();
  card.epochs = options.epochs;
  card.patience = options.patience;
  card.min_delta = options.min_delta;
  card.autotuned = options.autotune;
  card.config.find_unused_parameters = options.find_unused_parameters;
  return card;
}

TensorsByName search_and_train(const Model& model, const Trainable& trainable,
                               const FitOptions& options, Fitted& fitted) {
  const Undo undo(model);
  const auto peers = Group::world().peers();
  const auto log = log_of_rank(peers.rank, options.search.verbose);
  auto card = card_of(trainable, options);  // Before a checkpoint replaces the initial weights.
  auto searching = options.search;
  std::optional<Checkpoints> checkpoints;
  Saved saved;
  TensorsByName tensors;
  const auto checkpoint = checkpoint_path(options.checkpoint);
  if (!checkpoint.empty()) {
    searching.journal =
        searching.journal.empty() ? checkpoint.string() + ".study" : searching.journal.string();
    if (auto found = checkpoints.emplace(checkpoint, trainable.identity(), peers, log).load()) {
      saved = std::move(*found);
      tensors = read_tensors(saved);
      load_weights(model, tensors, "model/");
    } else {  // The program may start from other weights next time.
      checkpoints->save({}, {},
                        [&](const auto&) { return writer_of(weights_of(model, "model/")); });
    }
  }
  const bool resumes = !saved.params.empty();
  searching.trials = resumes ? 1 : searching.trials;  // Then the journal is only read.
  fitted.study = search(model, trainable, searching, peers, log);
  fitted.params = resumes ? saved.params : fitted.study.best_params();
  log.info("training with " + to_text(fitted.params));
  card.recipe = fitted.params;
  Start start{.position = saved.position,
              .checkpoints = checkpoints ? &*checkpoints : nullptr,
              .tensors = resumes ? &tensors : nullptr,
              .verbose = options.search.verbose};
  auto best = train_winner(model, trainable, card, start);
  fitted.position = start.position;
  if (peers.rank == 0) {
    write_card(card, card_path(options.card, options.save_path, checkpoint), log);
  }
  return best;
}

}  // namespace

Study tune(const Model& model, const Loader& training, const Loader& validation,
           const TuneOptions& options) {
  check_search(options.trials, options.epochs_per_trial);
  std::optional<preempt::Watch> watch;
  if (!options.journal.empty()) {
    watch.emplace();
  }
  const auto peers = set_up(model).peers();
  const auto log = log_of_rank(peers.rank, options.verbose);
  return search(model, Trainable(model, training, validation, options, log), options, peers, log);
}

Fitted fit(const Model& model, const Loader& training, const Loader& validation,
           const FitOptions& options) {
  check_search(options.search.trials, options.search.epochs_per_trial);
  validate(LoopOptions{.recipe = {.epochs = options.epochs},
                       .patience = options.patience,
                       .min_delta = options.min_delta});
  std::optional<preempt::Watch> watch;
  if (!options.checkpoint.empty() || !options.search.journal.empty()) {
    watch.emplace();
  }
  const auto group = set_up(model);
  const Trainable trainable(model, training, validation, options.search,
                            log_of_rank(group.rank(), options.search.verbose));
  Fitted fitted;
  load_weights(model, search_and_train(model, trainable, options, fitted), "best/");
  if (!options.save_path.empty()) {
    save0(model, options.save_path);
  }
  if (options.test) {
    fitted.test_score = trainable.score(model, *options.test);
  }
  return fitted;
}

Reproduction replay(const std::filesystem::path& card, const Model& model, const Loader& training,
                    const Loader& validation, const Loss& loss) {
  const auto stored = read_card(card);
  require(stored.source == "fit", card.string() + " was not written by fit. Give one that was.");
  require(stored.loss != Card::kFunction || loss,
          card.string() + " is of a run with a loss of its own. Pass that loss.");
  const auto log = log_of_rank(set_up(model).rank(), true);
  const Trainable trainable(model, training, validation,
                            {.loss = loss,
                             .metric = parse_metric(stored.metric),
                             .seed = stored.seed,
                             .lr_scaling = stored.lr_scaling,
                             .sanity = false},
                            log);
  auto rerun = card_of(trainable, {.epochs = stored.epochs,
                                   .patience = stored.patience,
                                   .min_delta = stored.min_delta,
                                   .find_unused_parameters = stored.config.find_unused_parameters});
  rerun.recipe = stored.recipe;
  Start start;
  if (has_same_device(stored, rerun.environment)) {
    start.settings = stored.settings;
    rerun.autotuned = stored.autotuned;
  }
  const auto best = [&] {
    const Undo undo(model);
    return train_winner(model, trainable, rerun, start);
  }();
  load_weights(model, best, "best/");
  auto comparison = compare(stored, rerun);
  log.info(comparison.text());
  return comparison;
}

FoundRate find_lr(const Model& model, const Loader& loader, const Loss& loss,
                  OptimizerKind optimizer, const RangeOptions& options) {
  return Trainable(model, loader, loader, {.loss = loss, .sanity = false}, Log(false))
      .find_lr(optimizer, options);
}

}  // namespace autotrainer
