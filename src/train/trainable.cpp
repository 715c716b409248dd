// Inspects a C++ model and its data, describes them for checkpoints, and runs the range test.

#include "train/trainable.h"

#include <ATen/ATen.h>
#include <torch/nn/module.h>

#include <sstream>

#include "autotrainer/data/checks.h"
#include "autotrainer/train/step.h"
#include "base/errors.h"
#include "base/text.h"
#include "data/data_sums.h"
#include "recipe/metric_names.h"
#include "speed/snapshot.h"
#include "train/loss_terms.h"
#include "train/modes.h"
#include "train/setup.h"
#include "train/undo.h"

namespace autotrainer {
namespace {

/// Returns rows from all over the data, which may be sorted by class. Every run gets the same rows.
Batch sample_of(const Loader& loader, std::int64_t rows) {
  require(loader.samples() > 0, "A loader has no samples. Give it at least one.");
  const Snapshot random_generators({});
  auto generator = at::globalContext().defaultGenerator(at::kCPU);
  generator.set_current_seed(0);  // at::manual_seed would reset the GPUs' too.
  const auto count = std::min(rows, loader.samples());
  Indices numbers(count);
  for (std::int64_t i = 0; i < count; ++i) {
    numbers[i] = i * loader.samples() / count;
  }
  std::vector<at::Tensor> data;
  std::vector<at::Tensor> targets;
  for (auto one = loader.with({}).batches(numbers); one != Loader::end(); ++one) {
    data.push_back(one->data);
    targets.push_back(one->target);
  }
  random_generators.restore();
  return {.data = at::cat(data), .target = targets[0].defined() ? at::cat(targets) : at::Tensor()};
}

/// Describes the data by its size, some rows and the sums of all. Randomly transformed values are
/// left out, as another release may draw them differently.
std::string describe(const Loader& loader, const Log& log) {
  constexpr std::int64_t kRows = 64;
  const auto [data, target] = sample_of(loader, kRows);
  return c10::str(loader.samples(), " samples of shape ", data[0].sizes(), "\nvalues ",
                  loader.with({}).is_random() ? "that vary" : digest(describe_values(data)),
                  "\ntargets ", digest(describe_values(target)), sum_lines_of(loader, log));
}

std::string describe(const Model& model) {
  std::ostringstream text;
  for (const auto& module : model.ptr()->modules()) {
    text << module->name() << '\n';
  }
  for (const auto& [name, parameter] : model.named_parameters()) {
    text << name << ' ' << parameter.sizes() << (parameter.requires_grad() ? "\n" : " frozen\n");
  }
  return text.str();
}

}  // namespace

std::string name_of_metric(Metric metric) {
  return std::string(kMetricNames.at(static_cast<std::size_t>(metric)));
}

Trainable::Trainable(Model model, const Loader& training, Loader validation, TuneOptions options,
                     Log log, const std::vector<at::Tensor>& optimized)
    : model_(std::move(model)),
      training_(training.with({.batch_size = training.options().batch_size,
                               .shuffle = training.options().shuffle,
                               .drop_last = training.options().drop_last,
                               .device = model_.device()})),
      validation_(std::move(validation)),
      options_(std::move(options)),
      log_(std::move(log)) {
  const auto example = training_.example(2);
  const auto sample = sample_of(training_, rows_to_check(example.data[0].numel()));
  if (!options_.loss) {
    const auto evaluating = eval_mode(model_);
    objective_ = infer_objective(model_.forward(example.data), example.target, sample.target);
    log_.info(c10::str("loss: ", name_of(objective_->kind), " (", objective_->reason, ")"));
  } else {
    name_untrained(optimized);
  }
  if (const auto kept = describe_kept(model_); !kept.empty()) {
    log_.info(kept);
  }
  if (options_.sanity) {
    auto findings =
        check_data(sample.data, sample.target, objective_ ? name_of(objective_->kind) : "");
    const auto held_out = sample_of(validation_, sample.data.size(0)).data;
    std::ranges::copy(check_overlap(hash_rows({sample.data}), hash_rows({held_out})),
                      std::back_inserter(findings));
    std::ranges::for_each(findings, [&](auto& finding) { log_.warn(finding); });
  }
  const auto is_conv_weight = [](const at::Tensor& parameter) { return parameter.dim() == 4; };
  problem_ = {
      .samples = training_.samples(),
      .batch_size = training_.options().batch_size,
      .classifies = objective_ && objective_->classifies(),
      .images = example.data.dim() == 4 && std::ranges::any_of(model_.parameters(), is_conv_weight),
      .scales_lr = options_.lr_scaling};
}

/// Warns if the program's loss has parameters of its own that the run will leave as they are.
void Trainable::name_untrained(std::vector<at::Tensor> known) const {
  std::ranges::copy(model_.parameters(), std::back_inserter(known));
  const Snapshot random_generators({});
  const auto evaluating = eval_mode(model_);
  std::string finding;
  try {
    const auto [data, target] =
        training_.example(std::min(training_.options().batch_size, training_.samples()));
    finding = check_trained(options_.loss(model_.forward(data).detach(), target), known);
  } catch (const std::exception& error) {  // A step will meet the same error, and report it.
    log_.debug(error.what());
  }
  random_generators.restore();
  if (!finding.empty()) {
    log_.warn(finding);
  }
}

Identity Trainable::identity() const {
  return {{"language", "C++"},
          {"model", describe(model_)},
          {"training data set", describe(training_, log_)},
          {"validation data set", describe(validation_, log_)},
          {"loss", std::string(objective_ ? name_of(objective_->kind) : "a function")},
          {"metric", name_of_metric(options_.metric)},
          {"seed", std::to_string(options_.seed)},
          {"search", c10::str(options_.epochs_per_trial, " epochs a trial\nlr_scaling ",
                              options_.lr_scaling, "\nbatch ", problem_.batch_size, "\n",
                              options_.space ? to_text(*options_.space) : "the default space")}};
}

double Trainable::score(const Model& model, const Loader& loader) const {
  return evaluate(model, loader, options_.metric, objective_ ? Loss(*objective_) : options_.loss);
}

Loader Trainable::training(const Recipe& recipe) const {
  auto options = training_.options();
  options.batch_size = recipe.batch_size > 0 ? recipe.batch_size : options.batch_size;
  options.shard_seed = epoch_seed(options_.seed, -1);
  return training_.with(options);
}

Loader Trainable::training_without_lone_samples(const Recipe& recipe) const {
  auto options = training(recipe).options();
  if (has_batch_norm(model_) && !options.drop_last) {
    options.drop_last = must_drop_last(training_.samples(), options.batch_size, world_size(), log_);
  }
  return training_.with(options);
}

LearnerOptions Trainable::learner_options(const Recipe& recipe) const {
  auto smoothed = objective_.value_or(Objective());
  smoothed.label_smoothing = recipe.label_smoothing;
  return {.recipe = recipe,
          .loss = objective_ ? Loss(smoothed) : options_.loss,
          .seed = options_.seed,
          .score = [this](const Model& model) { return score(model, validation_); }};
}

void Trainable::require_finite_data() const {
  constexpr std::int64_t kBatch = 64;
  for (const auto* loader : {&training_, &validation_}) {
    std::int64_t first = 0;
    for (const auto& [data, target] : loader->with({.batch_size = kBatch})) {
      const auto row = std::max(first_non_finite_row(data), first_non_finite_row(target));
      require(row < 0, c10::str("Sample ", first + row, " of the ",
                                loader == &training_ ? "training" : "validation",
                                " data holds NaN or Inf. Drop or fill it."));
      first += kBatch;
    }
  }
}

FoundRate Trainable::find_lr(OptimizerKind optimizer, const RangeOptions& range) const {
  const Undo undo(model_);
  const Recipe recipe{.optimizer = optimizer, .lr = 1};
  const RecipeOptimizer owner(model_, recipe);
  ModuleLearner learner({.model = model_, .loader = training(recipe), .optimizer = owner.handle()},
                        learner_options(recipe));
  int epoch = 0;
  const auto step = [&](double lr) {
    if (!learner.step(lr)) {
      learner.begin_epoch(epoch++, 0);
      require(learner.step(lr), "The loader yields no batch. Give it more samples.");
    }
    const double loss = learner.take_losses().front();
    if (!std::isfinite(loss)) {
      require_finite_data();
    }
    return loss;
  };
  return range_test(step, range);
}

}  // namespace autotrainer
