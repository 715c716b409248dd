// Tunes the batch size and the learning rate of a LibTorch model, and saves each result as a pin
// for later runs to reuse.

#include "autotrainer/train/pins.h"

#include "autotrainer/plan/resources.h"
#include "autotrainer/train/fit.h"
#include "train/setup.h"

namespace autotrainer {

FitsInMemory within_memory_of(c10::Device device, FitsInMemory fits) {
  if (!device.is_cpu()) {
    return fits;
  }
  const auto share = share_of(detect(), current_job());
  return within_host_memory(std::move(fits), share.memory_bytes / 10 * 8);
}

BatchPin tune_batch_size(const Model& model, const Loader& loader, const BatchPinOptions& options) {
  const auto peers = join_and_place(model).peers();
  const auto fits = step_probe(model, loader.with({.device = model.device()}), options.loss);
  return pin_batch_size(within_memory_of(model.device(), fits), options.effective_batch_size,
                        options.num_devices.value_or(peers.size), options.pin, peers,
                        log_of_rank(peers.rank, true));
}

LRPin tune_learning_rate(const Model& model, const Loader& loader, const Loss& loss,
                         const PinOptions& pin) {
  const auto peers = join_and_place(model).peers();
  return pin_learning_rate([&] { return find_lr(model, loader, loss); }, pin, peers,
                           log_of_rank(peers.rank, true));
}

}  // namespace autotrainer
