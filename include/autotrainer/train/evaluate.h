#pragma once

// Declares `evaluate`, which scores a model on a loader's data.

#include "autotrainer/data/loader.h"
#include "autotrainer/train/loss.h"
#include "autotrainer/train/metrics.h"
#include "autotrainer/train/model.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Scores the model in evaluation mode on all of the loader's batches, whether or not the loader is
/// split among ranks. The ranks of a prepared model split the work, count each sample once, and get
/// the same value; all of them must call it. An empty `loss` is `default_loss`.
double evaluate(const Model& model, const Loader& loader, Metric metric = Metric::loss,
                const Loss& loss = {});

}  // namespace autotrainer
#pragma GCC visibility pop
