#include "autotrainer/train/fit.h"

#include "autotrainer/base/errors.h"
#include "autotrainer/train/monitor.h"
#include "autotrainer/train/ranks.h"
#include "autotrainer/train/snapshot.h"
#include "train/course.h"
#include "train/setup.h"

namespace autotrainer {
namespace {

/// Puts the model and torch's random streams back when it goes.
class Undo {
 public:
  explicit Undo(const Model& model) : before_(model.state()), modes_(model) {
    before_.set_gradients_aside();
  }
  Undo(const Undo&) = delete;
  Undo& operator=(const Undo&) = delete;
  ~Undo() { before_.restore(); }

 private:
  Snapshot before_;
  ModeGuard modes_;
};

Group set_up(const Model& model) {
  auto group = join_and_place(model);
  group.broadcast(model.state());
  return group;
}

Study search(const Model& model, const Course& course, const TuneOptions& options,
             const Peers& peers, const Log& log) {
  const auto run = [&](const Params& params, const std::function<bool(int, double)>& at_rung) {
    const Undo undo(model);
    auto recipe = recipe_from(params, course.problem());
    recipe.epochs = recipe.epochs > 0 ? recipe.epochs : options.epochs_per_trial;
    const RecipeOptimizer owner(model, recipe);
    const auto loader = course.training(recipe);
    ModuleLearner learner({.model = model, .loader = loader, .optimizer = owner.handle()}, owner,
                          course.lesson(recipe));
    auto loop = course.loop(recipe, loader);
    loop.at_rung = at_rung;
    loop.should_stop = [&] { return !options.journal.empty() && preempt::preempted(); };
    course.run(learner, loop, {}, {}, Log(false));
  };
  return search_by_halving(run,
                           {.trials = options.trials,
                            .space = options.space,
                            .problem = course.problem(),
                            .found_lr = [&] { return course.find_lr(OptimizerKind::adamw, {}).lr; },
                            .direction = course.loop({}, course.training({})).direction,
                            .seed = options.seed,
                            .journal = options.journal,
                            .identity = options.journal.empty() ? Identity() : course.identity()},
                           peers, log);
}

/// Batch norm cannot train on the one sample that a short last round may leave a rank.
Loader without_lone_samples(const Model& model, const Loader& loader, int ranks, const Log& log) {
  auto options = loader.options();
  const auto rest = loader.samples() % (options.batch_size * ranks);
  const bool has_statistics = model.state().size() > model.parameters().size();
  if (has_statistics && !options.drop_last && rest > 0 && rest / 2 < ranks &&
      rest < loader.samples()) {
    log.info(c10::str("each epoch leaves out its last ", rest, " samples, too few for batch norm"));
    options.drop_last = true;
  }
  return loader.with(options);
}

/// Returns the best epoch's weights.
TensorsByName train_winner(const Model& model, const Course& course, const FitOptions& options,
                           Checkpoints* checkpoints, const TensorsByName* resumed, Fitted& fitted) {
  const auto peers = Group::world().peers();
  const auto log = log_of_rank(peers.rank, options.search.verbose);
  auto recipe = recipe_from(fitted.params, course.problem(), peers.size);
  recipe.epochs = recipe.epochs > 0 ? recipe.epochs : options.epochs;
  const RecipeOptimizer owner(model, recipe);
  TrainingMonitor monitor({}, log_of_rank(peers.rank, false));
  auto lesson = course.lesson(recipe);
  lesson.monitor = &monitor;
  auto prepared = prepare(
      model, without_lone_samples(model, course.training(recipe), peers.size, log), owner.handle(),
      {.loss = lesson.loss,
       .autotune = options.autotune,
       .find_unused_parameters = options.find_unused_parameters,
       .verbose = options.search.verbose});
  prepared.optimizer = prepared.optimizer.fused_if_possible();
  auto loop = course.loop(recipe, prepared.loader);
  loop.params = fitted.params;
  loop.patience = options.patience;
  loop.min_delta = options.min_delta;
  loop.checkpoints = checkpoints;
  loop.progress_bar = options.search.verbose;
  ModuleLearner learner(std::move(prepared), owner, lesson);
  if (resumed != nullptr) {
    learner.resume(*resumed);
  }
  try {
    fitted.position = course.run(learner, loop, fitted.position, peers, log);
  } catch (const NotFinite& error) {
    if (learner.best().empty()) {
      throw;
    }
    log.warn(c10::str(error.what(), " The best epoch before that is returned"));
  }
  return learner.best();
}

TensorsByName search_and_train(const Model& model, const Course& course, const FitOptions& options,
                               Fitted& fitted) {
  const Undo undo(model);
  const auto peers = Group::world().peers();
  const auto log = log_of_rank(peers.rank, options.search.verbose);
  auto searching = options.search;
  std::optional<Checkpoints> checkpoints;
  Saved saved;
  TensorsByName tensors;
  if (!options.checkpoint.empty()) {
    searching.journal = searching.journal.empty() ? options.checkpoint.string() + ".study"
                                                  : searching.journal.string();
    if (auto found =
            checkpoints.emplace(options.checkpoint, course.identity(), peers, log).load()) {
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
  fitted.study = search(model, course, searching, peers, log);
  fitted.params = resumes ? saved.params : fitted.study.best_params();
  fitted.position = saved.position;
  log.info("training with " + to_text(fitted.params));
  return train_winner(model, course, options, checkpoints ? &*checkpoints : nullptr,
                      resumes ? &tensors : nullptr, fitted);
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
  return search(model, Course(model, training, validation, options, log), options, peers, log);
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
  const Course course(model, training, validation, options.search,
                      log_of_rank(group.rank(), options.search.verbose));
  Fitted fitted;
  load_weights(model, search_and_train(model, course, options, fitted), "best/");
  if (!options.save_path.empty()) {
    save0(model, options.save_path);
  }
  if (options.test) {
    fitted.test_score = course.score(model, *options.test);
  }
  return fitted;
}

FoundRate find_lr(const Model& model, const Loader& loader, const Loss& loss,
                  OptimizerKind optimizer, const RangeOptions& options) {
  return Course(model, loader, loader, {.loss = loss, .sanity = false}, Log(false))
      .find_lr(optimizer, options);
}

}  // namespace autotrainer
