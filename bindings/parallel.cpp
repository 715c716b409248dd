// Exposes the rendezvous of ranks and the helpers of data-parallel training to Python.

#include "parallel/backward_watch.h"
#include "parallel/rendezvous.h"
#include "parallel/replica.h"
#include "tensors.h"

namespace autotrainer::bindings {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// Returns a number that changes when an entry of `holder[table]` is added, removed or replaced,
/// for any of these holders and tables. It takes nanoseconds for each entry.
std::uint64_t identity_of_members(const py::list& holders, const py::tuple& tables) {
  constexpr std::uint64_t kPrime = 0x100000001b3;
  std::uint64_t identity = 0;
  for (const auto holder : holders) {
    for (const auto table : tables) {
      auto* const members = PyDict_GetItem(holder.ptr(), table.ptr());
      PyObject* member = nullptr;
      // A scripted module's tables are not dicts, and cannot change.
      for (Py_ssize_t at = 0; members != nullptr && PyDict_Next(members, &at, nullptr, &member);) {
        identity = (identity + reinterpret_cast<std::uintptr_t>(member)) * kPrime;
      }
    }
  }
  return identity;
}

void bind_replica(py::module_& module) {
  py::class_<RankLink>(module, "RankLink")
      .def(py::init([](const Peers& peers, const decltype(Mailbox::post)& post,
                       const decltype(Mailbox::read)& read, const Log& log) {
        return RankLink{.peers = peers, .mailbox = {.post = post, .read = read}, .log = log};
      }));
  module.def("name_shared_generators", name_shared_generators);
  module.def("compare_last_weights", compare_last_weights);

  py::class_<DriftCheck>(module, "DriftCheck")
      .def("is_due", &DriftCheck::is_due)
      .def("after_averaged_pass", &DriftCheck::after_averaged_pass)
      .def("has_suspicion", &DriftCheck::has_suspicion)
      .def("after_step", &DriftCheck::after_step)
      .def("after_local_pass", &DriftCheck::after_local_pass, WithoutGil())
      .def("keep_last", &DriftCheck::keep_last)
      .def("tolerate", &DriftCheck::tolerate)
      .def("await_change", &DriftCheck::await_change, WithoutGil());
  py::class_<Replica>(module, "Replica")
      .def(py::init<const RankLink&, Replica::Broadcast, NamedTensors>())
      .def_property_readonly("check", &Replica::check)
      .def("follow", &Replica::follow)
      .def("agree_on_buffers", &Replica::agree_on_buffers)
      .def("sends_buffers", &Replica::sends_buffers)
      .def("share_buffers", &Replica::share_buffers);
}

}  // namespace

void bind_parallel(py::module_& module) {
  py::class_<StoreAddress>(module, "StoreAddress")
      .def_readonly("host", &StoreAddress::host)
      .def_readonly("port", &StoreAddress::port)
      .def_readonly("prefix", &StoreAddress::prefix);
  module.def("rendezvous", [](const Job& job, const Log& log) {
    return rendezvous(job, log, [] {
      {
        const py::gil_scoped_release let_other_threads_run;
      }
      if (PyErr_CheckSignals() != 0) {
        throw py::error_already_set();
      }
    });
  });

  py::class_<BackwardWatch>(module, "BackwardWatch")
      .def(py::init<const std::vector<at::Tensor>&, BackwardWatch::Listener>())
      .def("listen_to", &BackwardWatch::listen_to)
      .def("is_current", &BackwardWatch::is_current)
      .def("watches", &BackwardWatch::watches)
      .def("unknown_among", &BackwardWatch::unknown_among);
  module.def("identity_of_members", identity_of_members);
  module.def("average_gradients", average_gradients, WithoutGil());
  bind_replica(module);
}

}  // namespace autotrainer::bindings
