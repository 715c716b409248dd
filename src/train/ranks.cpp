// Defers gradient averaging, gathers sharded state and saves a model from rank 0, for C++ programs
// on several ranks.

#include "autotrainer/train/ranks.h"

#include <torch/nn/module.h>
#include <torch/serialize/archive.h>

#include <ostream>

#include "base/files.h"
#include "parallel/sharded.h"
#include "train/optimizer_state.h"

namespace autotrainer {

NoSync::NoSync(const Model& model)
    : parallel_(model.parallel()), was_deferred_(parallel_ && parallel_->defers_reduction()) {
  if (parallel_) {
    parallel_->defer_reduction(true);
  }
}

NoSync::~NoSync() {
  if (parallel_) {
    parallel_->defer_reduction(was_deferred_);
  }
}

GatheredState::GatheredState(const Model& model, std::optional<Optimizer> optimizer)
    : optimizer_(std::move(optimizer)) {
  if (!model.parallel() || !model.parallel()->is_sharded()) {
    return;
  }
  sharded_ = std::dynamic_pointer_cast<Sharded>(model.parallel());
  sharded_->unshard();
  if (optimizer_) {
    for_each_state(*optimizer_,
                   [&](auto& parameter, auto& state) { sharded_->unshard(parameter, state); });
  }
}

GatheredState::~GatheredState() {
  if (sharded_) {
    sharded_->reshard();
  }
  if (sharded_ && optimizer_) {
    for_each_state(*optimizer_,
                   [&](auto& parameter, auto& state) { sharded_->reshard(parameter, state); });
  }
}

NamedTensors state_dict(const Model& model) {
  const GatheredState whole(model);
  auto tensors = model.named_parameters();
  std::ranges::copy(model.ptr()->named_buffers().pairs(), std::back_inserter(tensors));
  for (auto& [name, tensor] : tensors) {
    tensor = tensor.variable_data().contiguous();
  }
  return tensors;
}

void save0(const Model& model, const std::filesystem::path& path) {
  const GatheredState whole(model);
  if (is_main()) {
    torch::serialize::OutputArchive archive;
    model.ptr()->save(archive);
    write_stream(path, [&](std::ostream& file) {
      // torch is not told of a failure, which it would report without the cause or the path.
      archive.save_to([&](const void* bytes, std::size_t count) {
        file.write(static_cast<const char*>(bytes), static_cast<std::streamsize>(count));
        return count;
      });
    });
  }
}

}  // namespace autotrainer
