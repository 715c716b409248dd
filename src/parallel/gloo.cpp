// Creates the Gloo back end, which carries collectives on CPU tensors.

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "base/text.h"
#include "parallel/backends.h"

namespace autotrainer {

Backend make_gloo(const c10::intrusive_ptr<c10d::Store>& store, const Job& job) {
  using Gloo = c10d::ProcessGroupGloo;
  auto options = Gloo::Options::create(std::chrono::seconds(job.timeout_seconds));
  for (const auto& name : split(Environment::current().text("GLOO_SOCKET_IFNAME"), ',')) {
    options->devices.push_back(name.empty() ? Gloo::createDefaultDevice()
                                            : Gloo::createDeviceForInterface(name));
  }
  options->threads = 2 * static_cast<int>(options->devices.size());
  return c10::make_intrusive<Gloo>(store, job.rank, job.world_size, options);
}

}  // namespace autotrainer
