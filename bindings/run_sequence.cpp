// Binds the sequence of a run, which calls back into Python's hooks, and the trials of its search.

#include "python_learner.h"
#include "run/run.h"
#include "run/run_files.h"
#include "run/run_lock.h"
#include "run/search_coordinator.h"
#include "run/trial.h"
#include "run/value_sum.h"

namespace autotrainer::bindings {
namespace {

using OptionalPath = std::optional<std::filesystem::path>;

/// Returns the path, or None for an empty one, which Python would take for the working folder.
OptionalPath path_or_none(const std::filesystem::path& path) {
  return path.empty() ? std::nullopt : std::optional(path);
}

/// Returns an empty path for None. Python's empty path is the working folder.
std::filesystem::path path_or_empty(const OptionalPath& path) {
  return path && path->empty() ? "." : path.value_or("");
}

/// Forwards each call to the method or attribute of the same name on a Python object.
class PythonHooks final : public RunHooks, public SearchHooks {
 public:
  explicit PythonHooks(py::object hooks) : hooks_(std::move(hooks)) {}

  Identity identity() override { return hooks_.attr("identity").cast<Identity>(); }
  std::string digest_weights() override {
    return hooks_.attr("digest_weights")().cast<std::string>();
  }
  std::map<std::string, std::string> environment() override {
    return hooks_.attr("environment")().cast<std::map<std::string, std::string>>();
  }
  RunLearner& make_learner(const Recipe& recipe, const std::optional<Settings>& settings) override {
    return learner_.emplace(hooks_.attr("make_learner")(recipe, settings));
  }
  std::optional<Settings> fix_choices() override {
    return hooks_.attr("fix_choices")().cast<std::optional<Settings>>();
  }
  void require_finite_data() override { hooks_.attr("require_finite_data")(); }
  void use_best_weights() override { hooks_.attr("use_best_weights")(); }
  void save_weights(const std::filesystem::path& path) override {
    hooks_.attr("save_weights")(path);
  }

  Problem problem() override { return hooks_.attr("problem").cast<Problem>(); }
  std::string metric_name() override { return hooks_.attr("metric_name").cast<std::string>(); }
  Checkpoints::Write collect_initial_weights(const std::filesystem::path& shards) override {
    return as_writer(hooks_.attr("collect_initial_weights")(shards));
  }
  void load_initial_weights(const Saved& saved) override {
    hooks_.attr("load_initial_weights")(saved);
  }
  Params search(const std::filesystem::path& journal) override {
    return hooks_.attr("search")(path_or_none(journal)).cast<Params>();
  }
  void load_search(const std::filesystem::path& journal) override {
    hooks_.attr("load_search")(path_or_none(journal));
  }

 private:
  py::object hooks_;
  std::optional<PythonLearner> learner_;
};

void bind_run_options(py::module_& module) {
  auto options = plain_struct<RunOptions>(module, "RunOptions");
  options.def_readwrite("has_journal", &RunOptions::has_journal)
      .def_readwrite("rank", &RunOptions::rank)
      .def_readwrite("progress_bar", &RunOptions::progress_bar);
  for (const auto& path :
       {std::pair("save_path", &RunOptions::save_path),
        std::pair("checkpoint", &RunOptions::checkpoint), std::pair("card", &RunOptions::card),
        std::pair("journal", &RunOptions::journal)}) {
    const auto member = path.second;
    options.def_property(
        path.first, [member](const RunOptions& self) { return path_or_none(self.*member); },
        [member](RunOptions& self, const OptionalPath& to) { self.*member = path_or_empty(to); });
  }
  module.def("is_checkpoint_folder_shared", [] { return is_checkpoint_folder_shared(); });
}

std::vector<NamedPath> named_paths(const py::dict& paths) {
  std::vector<NamedPath> named;
  for (const auto& [name, path] : paths) {
    named.push_back({.name = py::str(name), .path = path_or_empty(path.cast<OptionalPath>())});
  }
  return named;
}

/// Adds a flat, contiguous array of float64 or int64 to the sum.
void add_array(ValueSum& sum, const py::buffer& values) {
  const auto array = values.request();
  if (array.ndim != 1 || array.itemsize != 8 || (array.size > 1 && array.strides[0] != 8)) {
    throw py::type_error("The array is not flat and contiguous, or not of 64 bits.");
  }
  const auto count = static_cast<std::size_t>(array.size);
  if (array.format == "d") {
    sum.add({static_cast<const double*>(array.ptr), count});
  } else {
    sum.add({static_cast<const std::int64_t*>(array.ptr), count});
  }
}

void bind_run_files(py::module_& module) {
  module.def("check_outputs", [](const py::dict& outputs, const py::dict& inputs, int rank) {
    check_outputs(named_paths(outputs), named_paths(inputs), rank);
  });
  py::class_<RunLock>(module, "RunLock")
      .def(py::init([](const OptionalPath& path, const Peers& peers, const Log& log,
                       const std::string& study) {
        return std::make_unique<RunLock>(path_or_empty(path), peers, log, study);
      }))
      .def("__enter__", [](const RunLock& /*self*/) {})
      .def("__exit__", [](RunLock& self, const py::args& /*error*/) { self.release(); });
  py::class_<ValueSum>(module, "ValueSum")
      .def(py::init())
      .def("add_array", add_array)
      .def("line", &ValueSum::line);
  module.def("is_worth_summing", is_worth_summing);
  module.attr("SAMPLES_ALWAYS_SUMMED") = kSamplesAlwaysSummed;
}

void bind_run(py::module_& module) {
  py::class_<Run>(module, "Run")
      .def(py::init<Card, RunOptions, Log>())
      .def_static("replaying",
                  [](Card card, std::set<std::string> given, const OptionalPath& workload,
                     bool progress_bar, const Log& log) {
                    const ReplayRequest request{.card = std::move(card),
                                                .given = std::move(given),
                                                .workload = path_or_empty(workload)};
                    return std::make_unique<Run>(request, log, progress_bar);
                  })
      .def_property_readonly("card", &Run::card)
      .def("fit",
           [](Run& self, py::object given, const Peers& peers) {
             PythonHooks hooks(std::move(given));
             self.fit(hooks, hooks, peers);
           })
      .def("train",
           [](Run& self, py::object given, const Recipe& recipe, const Peers& peers) {
             PythonHooks hooks(std::move(given));
             self.train(hooks, recipe, peers);
           })
      .def("train_from_config",
           [](Run& self, py::object given, double lr, const Peers& peers) {
             PythonHooks hooks(std::move(given));
             self.train_from_config(hooks, lr, peers);
           })
      .def("compare_with_original", &Run::compare_with_original)
      .def("__enter__", [](py::object self) { return self; })
      .def("__exit__", [](Run& self, const py::args& /*error*/) { self.stop_watching(); });
}

void bind_trials(py::module_& module) {
  module.def("recipe_for", recipe_for);
  module.def("train_trial", [](py::object given, const Recipe& recipe,
                               const std::function<bool(int, double)>& at_rung,
                               const std::function<bool()>& should_stop,
                               const std::function<void()>& require_finite_data) {
    PythonLearner learner(std::move(given));
    return train_trial(learner, recipe,
                       {.at_rung = at_rung,
                        .should_stop = should_stop,
                        .require_finite_data = require_finite_data});
  });
  plain_struct<TrialOutcome>(module, "TrialOutcome")
      .def_readwrite("number", &TrialOutcome::number)
      .def_readwrite("score", &TrialOutcome::score)
      .def_readwrite("error", &TrialOutcome::error)
      .def_readwrite("params", &TrialOutcome::params)
      .def("announce", announce_trial);
  module.def("announce_best", announce_best);
  module.def("check_journal", [](std::string place, int format, std::string study,
                                 std::int64_t trials, bool resume) {
    check_journal(
        {.place = std::move(place), .format = format, .study = std::move(study), .trials = trials},
        resume);
  });
  module.attr("JOURNAL_FORMAT") = kJournalFormat;
}

void bind_coordinator(py::module_& module) {
  py::class_<SearchCoordinator>(module, "SearchCoordinator")
      .def(py::init([](Peers peers, decltype(SharedCounters::add) add, bool stops_on_signal) {
        // Python's sleep lets its other threads run, and Ctrl-C through.
        const auto sleep = [](double time) { py::module_::import("time").attr("sleep")(time); };
        return SearchCoordinator(std::move(peers), {.add = std::move(add), .sleep = sleep},
                                 stops_on_signal);
      }))
      .def_property_readonly("peers", &SearchCoordinator::peers)
      .def("in_turn",
           [](SearchCoordinator& self, const py::function& work) {
             py::object result;
             self.in_turn([&] { result = work(); });
             return result;
           })
      .def("barrier", &SearchCoordinator::barrier)
      .def("stop", &SearchCoordinator::stop)
      .def("is_stopped", &SearchCoordinator::is_stopped)
      .def("fail", &SearchCoordinator::fail)
      .def("finish", &SearchCoordinator::finish);
}

}  // namespace

void bind_run_sequence(py::module_& module) {
  bind_run_options(module);
  bind_run_files(module);
  bind_run(module);
  bind_trials(module);
  bind_coordinator(module);
}

}  // namespace autotrainer::bindings
