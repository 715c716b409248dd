// Scores a model on a loader's batches, splitting them among the ranks so that each sample counts
// once.

#include "autotrainer/train/evaluate.h"

#include <c10/core/GradMode.h>

#include "parallel/parallel.h"

namespace autotrainer {

double evaluate(const Model& model, const Loader& loader, Metric metric, const Loss& loss) {
  const auto group = model.parallel() ? model.parallel()->group() : Group();
  if (model.parallel()) {
    model.parallel()->broadcast_buffers();
  }
  const c10::NoGradGuard no_grad;
  const auto evaluating = eval_mode(model);
  const auto whole = loader.with({.batch_size = loader.options().batch_size,
                                  .drop_last = loader.options().drop_last,
                                  .device = model.device()});
  const DataSplit shard{.rank = group.rank(), .world = group.size()};
  Indices own;
  bool ends_in_a_repeat = false;
  for (std::int64_t first = 0; first < whole.size(); first += shard.world) {
    const auto count = std::min<std::int64_t>(shard.world, whole.size() - first);
    own.push_back(first + shard.positions(count).front());
    ends_in_a_repeat = shard.repeats(count);
  }
  Meter meter(metric);
  auto left = own.size();
  for (auto batches = whole.batches(own); batches != Loader::end(); ++batches) {
    const auto& [data, target] = *batches;
    // A repeated batch runs too, since the forward pass may be a collective.
    const auto output = model.forward(data);
    if (--left == 0 && ends_in_a_repeat) {
      continue;
    }
    if (metric == Metric::loss) {
      meter.add_loss(loss ? loss(output, target) : default_loss(output, target), data.size(0));
    } else {
      meter.add(output, target);
    }
  }
  return meter.value(group.peers());
}

}  // namespace autotrainer
