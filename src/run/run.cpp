// Implements Run for a run that is new or resumed. What only a replay does is in replay.cpp.

#include "run/run.h"

#include "autotrainer/plan/technique_filter.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/text.h"
#include "plan/ruled_out.h"
#include "run/run_files.h"
#include "run/run_lock.h"
#include "run/trial.h"
#include "search/prepare_record.h"

namespace autotrainer {

Run::Run(Card card, RunOptions options, Log log)
    : card_(std::move(card)), options_(std::move(options)), log_(std::move(log)) {
  validate(LoopOptions{.recipe = {.epochs = card_.epochs},
                       .patience = card_.patience,
                       .min_delta = card_.min_delta});
  options_.checkpoint = checkpoint_path(options_.checkpoint);
  options_.card = card_path(options_.card, options_.save_path, options_.checkpoint);
  check_paths();
  card_.resumable = !options_.checkpoint.empty();
  if (card_.resumable || options_.has_journal) {
    watch_.emplace();
  }
}

/// Returns the file that keeps the search's trials, or an empty path if no file does.
std::filesystem::path Run::journal_file() const {
  const bool is_chosen = options_.has_journal || card_.source != "fit";
  return is_chosen ? options_.journal : journal_path(options_.checkpoint);
}

void Run::check_paths(const std::filesystem::path& resumed_from) const {
  auto outputs = files_of_checkpoint(options_.checkpoint);
  outputs.insert(outputs.end(), {{.name = "journal", .path = journal_file()},
                                 {.name = "weights", .path = options_.save_path},
                                 {.name = "card", .path = options_.card}});
  check_outputs(outputs,
                {{.name = "workload", .path = card_.workload},
                 {.name = "checkpoint at resume_from", .path = resumed_from}},
                options_.rank);
}

/// Records the model, the data and the environment in the card. The model must still have its
/// initial weights. It reads samples of the data, so it is skipped if the card will not be used.
void Run::describe(RunHooks& hooks, const Peers& peers, const Identity& additions) {
  if (options_.card.empty() && !original_) {
    return;
  }
  card_.identity = additions;
  card_.identity.merge(hooks.identity());
  card_.identity.erase("search");
  // Training begins from rank 0's weights. Only rank 0 writes a card, but all compare a replay.
  const auto weights = hooks.digest_weights();
  card_.identity["set of initial weights"] = original_ ? peers.all_gather(weights)[0] : weights;
  card_.environment = hooks.environment();
  card_.ranks = peers.size;
}

/// Returns the checkpoint to resume training from, or no value if the search has not ended. A run's
/// first checkpoint holds the initial weights, since the program may draw others next time.
std::optional<Saved> Run::open_checkpoints(SearchHooks& hooks, Checkpoints& checkpoints) const {
  auto saved = checkpoints.load();
  if (!saved) {
    checkpoints.save({}, {}, [&](auto& shards) { return hooks.collect_initial_weights(shards); });
  } else if (saved->params.empty()) {
    hooks.load_initial_weights(*saved);
    saved.reset();
  }
  return saved;
}

void Run::choose_recipe(SearchHooks& hooks, const std::optional<Saved>& saved) {
  const auto journal = journal_path(options_.checkpoint);
  if (saved) {
    hooks.load_search(journal);
    card_.recipe = saved->params;
  } else if (!original_) {
    card_.recipe = hooks.search(journal);
  }
  if (options_.checkpoint.empty()) {  // Training could not save itself, so a signal should end it.
    stop_watching();
  }
}

/// A replay takes its card's speed settings if they were chosen on such a device. It never
/// measures.
RunLearner& Run::make_learner(RunHooks& hooks, const Recipe& recipe,
                              std::optional<Settings> settings) {
  card_.autotuned |= settings.has_value();
  if (original_ && has_same_device(*original_, card_.environment)) {
    settings = original_->settings;
  } else if (original_) {
    card_.autotuned = false;
  }
  // Our own loop takes shortcuts beside the settings, such as a fused optimizer.
  if (original_ && !original_->ruled_out.empty()) {
    log_.info("the card's run ruled techniques out, so they count as in AUTOTRAINER_WITHOUT here");
  }
  const RuledOut as_before(original_ ? original_->ruled_out : TechniqueFilter::Keys());
  auto& learner = hooks.make_learner(recipe, settings);
  card_.ruled_out = techniques_ruled_out();
  card_.settings = prepare_record().settings;
  // A replay must apply what AUTOTRAINER_ONLY chose as it applies the winner of a search.
  card_.autotuned |= TechniqueFilter::read().only.has_value();
  return learner;
}

void Run::train_epochs(RunLearner& learner, LoopOptions loop, const std::optional<Saved>& saved,
                       const std::function<void()>& require_finite_data, const Peers& peers) {
  if (saved && !learner.resume(*saved)) {
    log_.info("the checkpoint has no optimizer state, so that begins afresh");
  }
  const auto batches_per_step = card_.config.gradient_accumulation_steps;
  loop.steps_per_epoch = (learner.batches_per_epoch() + batches_per_step - 1) / batches_per_step;
  loop.patience = card_.patience;
  loop.min_delta = card_.min_delta;
  loop.progress_bar = options_.progress_bar;
  loop.after_epoch = [&](const Position& position) {
    position_ = position;
    card_.set_curve(position);
  };
  loop.after_epoch(saved ? saved->position : Position());
  position_ = explaining_divergence(loop.recipe.lr, require_finite_data, [&] {
    return run_epochs(learner, loop, position_, peers, log_);
  });
}

void Run::write_results(RunHooks& hooks) const {
  if (!options_.save_path.empty()) {
    hooks.save_weights(options_.save_path);
    log_.info("wrote the weights to " + options_.save_path.string());
  }
  if (options_.rank == 0) {
    write_card(card_, options_.card, log_);
  }
}

Position Run::fit(RunHooks& hooks, SearchHooks& search, const Peers& peers) {
  const RunLock checkpoint_lock(options_.checkpoint, peers, log_);
  const RunLock journal_lock(journal_file(), peers, log_);
  describe(hooks, peers);
  std::optional<Checkpoints> checkpoints;
  std::optional<Saved> saved;
  if (!options_.checkpoint.empty()) {
    checkpoints.emplace(options_.checkpoint, hooks.identity(), peers, log_);
    saved = open_checkpoints(search, *checkpoints);
  }
  choose_recipe(search, saved);
  const auto recipe = recipe_for(card_.recipe, search.problem(), card_.epochs, peers.size);
  log_.info(fmt::format("training the winner for up to {}, at a rate of {:.3g}",
                        count_of(recipe.epochs, "epoch"), recipe.lr));
  const LoopOptions loop{.recipe = recipe,
                         .params = card_.recipe,
                         .metric = search.metric_name(),
                         .direction = direction_of("", card_.direction),
                         .checkpoints = checkpoints ? &*checkpoints : nullptr};
  auto choices = saved ? saved->choices : std::nullopt;
  auto& learner = make_learner(hooks, recipe, choices);
  // What follows a checkpoint must not depend on timings, or a resumed run would differ from it.
  const auto fix_choices = [&] { return choices = choices ? choices : hooks.fix_choices(); };
  if (checkpoints) {
    checkpoints->carry(fix_choices);
  }
  try {
    train_epochs(learner, loop, saved, [&] { hooks.require_finite_data(); }, peers);
  } catch (const NotFinite& error) {
    if (position_.best_epoch < 0) {
      throw;
    }
    log_.warn(fmt::format("{} The best epoch before that is returned", error.what()));
  }
  card_.settings = fix_choices().value_or(card_.settings);
  hooks.use_best_weights();
  write_results(hooks);
  return position_;
}

Position Run::train(RunHooks& hooks, const Recipe& recipe, const Peers& peers) {
  log_.info("schedule: 5% warm-up, then a cosine");
  describe(hooks, peers);
  auto& learner = make_learner(hooks, recipe);
  learner.keep_best();  // The initial weights, in case the first epoch diverges.
  const auto restore_and_check = [&] {
    hooks.use_best_weights();
    hooks.require_finite_data();
  };
  train_epochs(learner, {.recipe = recipe}, {}, restore_and_check, peers);
  hooks.use_best_weights();
  write_results(hooks);
  return position_;
}

Position Run::train_from_config(RunHooks& hooks, double lr, const Peers& peers) {
  const auto& config = card_.config;
  auto identity = hooks.identity();
  identity["seed"] = std::to_string(card_.seed);
  identity["search"] = "none, as it ran from a config";
  RunFiles files(config, identity, peers, log_);
  const auto& saved = files.saved();
  options_.checkpoint = files.checkpoint();
  options_.save_path = files.weights();
  if (!card_.workload.empty()) {
    options_.card = card_path(options_.card, "", options_.checkpoint);
    identity["workload file"] = digest(read_file(card_.workload).value_or(""));
  }
  least_of(peers, [&] {
    check_paths(files.start());
    return 0;
  });
  std::optional<preempt::Watch> watch;
  if (files.checkpoints() != nullptr) {
    watch.emplace();
    card_.resumable = true;
  }
  // The epochs before may have run under another config.
  identity["start"] =
      saved ? fmt::format("after epoch {}", saved->position.epoch) : "the beginning";
  describe(hooks, peers, identity);
  card_.epochs = config.epochs;
  card_.recipe = {{"optimizer", identity.at("optimizer")}, {"lr", lr}};
  const LoopOptions loop{.recipe = {.lr = lr, .epochs = config.epochs},
                         .checkpoints = files.checkpoints(),
                         .save_every_epochs = config.save_every_n_epochs};
  auto& learner = make_learner(hooks, loop.recipe);
  train_epochs(learner, loop, saved, [&] { hooks.require_finite_data(); }, peers);
  if (saved && saved->position.epoch >= config.epochs && std::filesystem::exists(options_.card)) {
    options_.card.clear();  // Nothing was trained, so the card of the run that did train stays.
  }
  write_results(hooks);
  return position_;
}

}  // namespace autotrainer
