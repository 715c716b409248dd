#include "autotrainer/train/prepare.h"

#include "autotrainer/base/errors.h"
#include "autotrainer/device/accelerator.h"
#include "autotrainer/device/backend.h"
#include "autotrainer/search/batch_search.h"
#include "autotrainer/train/probe.h"
#include "autotrainer/train/snapshot.h"
#include "train/setup.h"

namespace autotrainer {
namespace {

using TrySize = std::function<void(std::int64_t)>;

FitsInMemory memory_probe(const Model& model, const TrySize& try_size) {
  return [model, try_size, snapshot = Snapshot(model.state())](std::int64_t size) {
    const ModeGuard modes(model);
    snapshot.set_gradients_aside();
    bool fits = true;
    try {
      try_size(size);
      synchronize(model.device());
    } catch (const std::exception& error) {
      fits = false;
      if (!is_out_of_memory(error.what())) {
        snapshot.restore();
        throw;
      }
    }
    snapshot.restore();
    release_cached_memory(model.device());
    return fits;
  };
}

/// It probes in fp32, since a loop need not use autocast.
TensorLoader with_grown_batch(const Model& model, const TensorLoader& loader,
                              const PrepareOptions& options, const Log& log) {
  const auto try_size = [&](std::int64_t size) {
    const auto ballast = room_for_optimizer(model.parameters());
    const ModeGuard training(model, true);
    GradScaler none({.enabled = false});
    compute_gradients(model, options.loss, loader.example(size), none);
  };
  auto grown = loader.options();
  const auto growth =
      grow_batch(memory_probe(model, try_size), grown.batch_size, options.max_bs, loader.samples());
  log.info(growth.message);
  grown.batch_size = growth.size;
  return loader.with(grown);
}

Request request_from(const PrepareOptions& options) {
  return {.optimize = options.optimize,
          .amp = options.amp,
          .auto_bs = options.auto_bs,
          .autotune = options.autotune};
}

/// Rules leave lower precision to `train_step`, which has a scaler.
PreparedStep apply_rules(const Model& model, const Optimizer& optimizer, const Plan& plan) {
  apply_backend(plan.settings);
  set_prepared_precision(plan.settings.precision);
  return {.model = model, .optimizer = optimizer.with(plan.settings)};
}

PreparedStep apply_search(const Setup& setup, const Model& model, const Optimizer& optimizer,
                          const Batch& example, const TensorLoader* loader,
                          const PrepareOptions& options) {
  auto report = setup.search(options.loss, example, loader,
                             {.budget = options.budget, .cache = options.cache});
  const Tuned tuned(model, options.loss, optimizer, std::move(report));
  set_prepared_precision(setup.device().is_cuda() ? tuned.config().precision : Precision::fp32);
  return {.model = tuned.model(), .optimizer = tuned.optimizer()};
}

}  // namespace

Prepared prepare(const Model& model, const TensorLoader& loader, const Optimizer& optimizer,
                 const PrepareOptions& options) {
  require(!options.autotune || loader.size() > 0,
          "The loader yields no batch to measure on. Give it more samples, or drop_last = false.");
  Setup setup(model, optimizer, request_from(options), options.verbose);
  setup.add_loader();
  const auto plan = setup.announce_plan();
  auto on_device = loader.options();
  on_device.device = setup.device();
  auto batches = loader.with(on_device);
  if (plan.grow_batch) {
    batches = with_grown_batch(model, batches, options, setup.log());
  }
  const auto full_batch = std::min(batches.options().batch_size, batches.samples());
  auto step = options.autotune ? apply_search(setup, model, optimizer, batches.example(full_batch),
                                              &batches, options)
                               : apply_rules(model, optimizer, plan);
  return {.model = std::move(step.model), .loader = batches, .optimizer = step.optimizer};
}

PreparedStep prepare(const Model& model, const Batch& example, const Optimizer& optimizer,
                     const PrepareOptions& options) {
  const Setup setup(model, optimizer, request_from(options), options.verbose);
  const auto plan = setup.announce_plan();
  return options.autotune ? apply_search(setup, model, optimizer, example, nullptr, options)
                          : apply_rules(model, optimizer, plan);
}

std::int64_t find_batch_size(const Model& model, const TrySize& try_size, std::int64_t start,
                             std::int64_t max_bs) {
  return largest_batch(memory_probe(model, try_size), start, max_bs);
}

}  // namespace autotrainer
