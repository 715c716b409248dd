#include "autotrainer/train/configured.h"

#include <torch/optim/optimizer.h>

#include "autotrainer/train/monitor.h"
#include "autotrainer/train/ranks.h"
#include "base/errors.h"
#include "device/accelerator.h"
#include "run/run_files.h"
#include "train/setup.h"
#include "train/trainable.h"

namespace autotrainer {
namespace {

Prepared prepare_as(const TrainConfig& config, const Model& model, const Loader& loader,
                    const Optimizer& optimizer, bool verbose) {
  auto parts = prepare(model, loader, optimizer,
                       {.amp = false,
                        .fsdp = config.strategy == Strategy::fsdp,
                        .find_unused_parameters = config.find_unused_parameters,
                        .verbose = verbose});
  parts.model = parts.model.with(Settings{.precision = config.precision});
  parts.optimizer.scaler() = GradScaler({.enabled = config.precision == Precision::fp16,
                                         .init_scale = config.initial_scale,
                                         .dynamic = config.loss_scale == LossScale::dynamic});
  return parts;
}

LearnerOptions lesson_of(const TrainConfig& config, const Trainable& trainable, bool validates) {
  auto learning = trainable.learner_options({.grad_clip = config.max_grad_norm});
  learning.score = validates ? learning.score : nullptr;
  learning.batches_per_step = config.gradient_accumulation_steps;
  learning.sets_rate = learning.keeps_best = false;
  learning.saves_optimizer = config.save_optimizer_state;
  return learning;
}

Identity identity_of(const Trainable& trainable, const Optimizer& optimizer) {
  auto identity = trainable.identity();
  for (const auto* free : {"validation data set", "metric"}) {
    identity.erase(free);
  }
  const auto& plain = optimizer.get();
  identity["optimizer"] = c10::demangle(typeid(plain).name());
  identity["search"] = "none, as it ran from a config";
  return identity;
}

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
  std::optional<preempt::Watch> watch;
  if (chosen.save_path) {
    watch.emplace();
  }
  const Trainable trainable(model, training, options.validation.value_or(training),
                            {.loss = options.loss, .seed = options.seed, .sanity = false}, log);
  RunFiles files(chosen, identity_of(trainable, optimizer), peers, log);
  const auto parts = prepare_as(
      chosen, model,
      trainable.training_without_lone_samples({.batch_size = chosen.batch_size.value_or(0)}),
      optimizer, options.verbose);
  TrainingMonitor monitor({}, log_of_rank(peers.rank, false));
  auto learning = lesson_of(chosen, trainable, options.validation.has_value());
  learning.monitor = &monitor;
  ModuleLearner learner(parts, learning);
  const auto saved = files.saved().value_or(Saved());
  if (files.saved()) {
    learner.resume(read_tensors(saved));
  }
  auto loop = files.loop(parts.loader.size(), optimizer.param_groups().front().options().get_lr());
  loop.progress_bar = options.verbose;
  auto position = trainable.run(learner, loop, saved.position, peers, log);
  if (chosen.save_path) {
    save0(parts.model, files.weights());
  }
  return position;
}

}  // namespace autotrainer
