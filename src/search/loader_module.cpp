// Fills in the source of the Python module that `tune-loader --apply` writes.

#include "search/loader_module.h"

#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/json.h"

namespace autotrainer {
namespace {

constexpr std::string_view kModuleHeading =
    R"("""Written by `autotrainer tune-loader --apply`, which replaces it.)";

constexpr std::string_view kModuleSource = R"py({heading}

    from autotrainer_apply import make_loader
    loader = make_loader(dataset, shuffle=True, device=device)
"""

import torch
from torch.utils.data import DataLoader

WORKLOAD = {name}
NUM_THREADS = {num_threads}
MEMORY_POOL = {memory_pool}
NATIVE = {native}
NON_BLOCKING = {non_blocking}
LOADER_OPTIONS = {{
    "batch_size": {batch_size},
    "num_workers": {num_workers},
    "prefetch_factor": {prefetch_factor},
    "persistent_workers": {persistent_workers},
    "pin_memory": {pin_memory},
}}


def make_loader(dataset, *, device=None, **options):
    """A loader with the measured settings, which `options` override.

    It also sets torch's threads and the memory pool. With NON_BLOCKING, give `device`, and the
    batches arrive there. Persistent workers keep their first copy of the data set, so pass
    `persistent_workers=False` if the loop changes it.
    """
    torch.set_num_threads(NUM_THREADS)
    if MEMORY_POOL:
        import autotrainer

        autotrainer.use_memory_pool()
    options = {{**LOADER_OPTIONS, **options}}
    if not options["num_workers"]:
        options.update(prefetch_factor=None, persistent_workers=False)
    loader = DataLoader(dataset, **options)
    if NATIVE or (NON_BLOCKING and device is not None):
        import autotrainer

        return autotrainer.fast_loader(loader, device=device)
    return loader
)py";

std::string python_bool(bool value) { return value ? "True" : "False"; }

std::string python_count(std::int64_t value) { return value > 0 ? std::to_string(value) : "None"; }

}  // namespace

std::string loader_module_for(const LoaderReport& report) {
  const auto& knobs = report.best().knobs;
  const auto& loader = knobs.loader;
  return fmt::format(
      fmt::runtime(kModuleSource), fmt::arg("heading", kModuleHeading),
      fmt::arg("name", dump(Json(report.name))),  // A JSON string is a Python string too.
      fmt::arg("num_threads", python_count(knobs.threads)),
      fmt::arg("memory_pool", python_bool(knobs.memory_pool)),
      fmt::arg("native", python_bool(loader.native)),
      fmt::arg("non_blocking", python_bool(loader.non_blocking)),
      fmt::arg("batch_size", python_count(loader.batch_size)),
      fmt::arg("num_workers", loader.workers),
      fmt::arg("prefetch_factor", python_count(loader.prefetch)),
      fmt::arg("persistent_workers", python_bool(loader.persistent)),
      fmt::arg("pin_memory", python_bool(loader.pin_memory)));
}

void require_loader_module_is_ours() {
  require(!std::filesystem::exists(kLoaderModule) ||
              read_file(kLoaderModule).value_or("").starts_with(kModuleHeading),
          fmt::format("{} was not written by --apply. Move it away first.", kLoaderModule));
}

}  // namespace autotrainer
