// `train` from a config for C++ models: the hooks that Run::train_from_config calls.

#include "autotrainer/train/configured.h"

#include <torch/optim/optimizer.h>

#include "autotrainer/train/ranks.h"
#include "base/errors.h"
#include "device/accelerator.h"
#include "run/config_choices.h"
#include "run/run.h"
#include "run/run_files.h"
#include "search/prepare_record.h"
#include "train/modes.h"
#include "train/setup.h"
#include "train/trainable_hooks.h"

namespace autotrainer {
namespace {

/// Trains with the program's optimizer at its own rate. The last epoch's weights are the result.
class ConfigHooks final : public TrainableHooks {
 public:
  ConfigHooks(const Trainable& trainable, const Optimizer& optimizer, const TrainConfig& config,
              const TrainOptions& options)
      : TrainableHooks(trainable), optimizer_(optimizer), config_(config), options_(options) {}

  /// A config's run may be resumed with other validation data.
  Identity identity() override {
    auto identity = TrainableHooks::identity();
    identity.erase("validation data set");
    identity.erase("metric");
    const auto& plain = optimizer_.get();
    identity["optimizer"] = c10::demangle(typeid(plain).name());
    return identity;
  }

  RunLearner& make_learner(const Recipe& recipe,
                           const std::optional<Settings>& /*settings*/) override {
    auto learning = monitored_learning({.grad_clip = config_.max_grad_norm});
    learning.monitor->read_rate_from([lr = recipe.lr] { return lr; });
    learning.score = options_.validation ? learning.score : nullptr;
    learning.batches_per_step = config_.gradient_accumulation_steps;
    learning.sets_rate = learning.keeps_best = false;
    learning.saves_optimizer = config_.save_optimizer_state;
    learner_ = std::make_unique<ModuleLearner>(prepare_as_configured(), learning);
    return *learner_;
  }

  void use_best_weights() override { load_weights(learner_->model(), learner_->best(), "best/"); }
  void save_weights(const std::filesystem::path& path) override { save0(learner_->model(), path); }

 private:
  Prepared prepare_as_configured() const {
    const auto loader =
        trainable().training_without_lone_samples({.batch_size = config_.batch_size.value_or(0)});
    auto parts = prepare(trainable().model(), loader, optimizer_,
                         {.amp = false,
                          .fsdp = config_.strategy == Strategy::fsdp,
                          .find_unused_parameters = config_.find_unused_parameters,
                          .verbose = options_.verbose});
    auto settings = prepare_record().settings;
    settings.precision = config_.precision;
    parts.model = parts.model.with(settings);
    parts.optimizer.scaler() = GradScaler({.enabled = config_.precision == Precision::fp16,
                                           .init_scale = config_.initial_scale,
                                           .dynamic = config_.loss_scale == LossScale::dynamic});
    return parts;
  }

  const Optimizer& optimizer_;
  const TrainConfig& config_;
  const TrainOptions& options_;
  std::unique_ptr<ModuleLearner> learner_;
};

}  // namespace

Position train(const Model& model, const Loader& training, const Optimizer& optimizer,
               const TrainConfig& config, const TrainOptions& options) {
  const auto peers = join_and_place(model, config.strategy == Strategy::fsdp).peers();
  const auto gpu = gpu_at(training_device(model.named_parameters(), current_job()));
  const auto log = log_of_rank(peers.rank, options.verbose);
  const auto chosen = resolve(with_default_save_path(config),
                              {.gpu = gpu, .ranks = peers.size, .python = false}, log);
  require(!chosen.save_path || !chosen.save_optimizer_state || is_elementwise(optimizer),
          "This optimizer's state cannot be saved. Use SGD, Adam, AdamW, RMSprop or Adagrad, or "
          "set save_optimizer_state to false.");
  Run run({.source = "config", .seed = options.seed, .config = chosen},
          {.rank = peers.rank, .progress_bar = options.verbose}, log);
  const Trainable trainable(model, training, options.validation.value_or(training),
                            {.loss = options.loss, .seed = options.seed, .sanity = false}, log,
                            optimizer.parameters());
  if (has_batch_norm(model)) {
    name_accumulated_norms(chosen, log);
  }
  ConfigHooks hooks(trainable, optimizer, chosen, options);
  return run.train_from_config(hooks, optimizer.param_groups().front().options().get_lr(), peers);
}

}  // namespace autotrainer
