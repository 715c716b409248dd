#pragma once

// Lets the core's epoch loop drive a learner that is written in Python.

#include "module.h"
#include "python_writer.h"
#include "run/hooks.h"

namespace autotrainer::bindings {

/// Forwards each call to the method of the same name on a Python object.
class PythonLearner final : public RunLearner {
 public:
  explicit PythonLearner(py::object learner) : learner_(std::move(learner)) {}

  void begin_epoch(int epoch, std::int64_t skip) override {
    learner_.attr("begin_epoch")(epoch, skip);
  }
  bool step(double lr_factor) override { return learner_.attr("step")(lr_factor).cast<bool>(); }
  std::vector<double> take_losses() override {
    return learner_.attr("take_losses")().cast<std::vector<double>>();
  }
  bool has_finite_weights() override { return learner_.attr("has_finite_weights")().cast<bool>(); }
  std::optional<double> validate() override {
    return learner_.attr("validate")().cast<std::optional<double>>();
  }
  void keep_best() override { learner_.attr("keep_best")(); }
  Checkpoints::Write collect(const std::filesystem::path& shards) override {
    return as_writer(learner_.attr("collect")(shards));
  }
  std::int64_t batches_per_epoch() override {
    return learner_.attr("batches_per_epoch")().cast<std::int64_t>();
  }
  bool resume(const Saved& saved) override { return learner_.attr("resume")(saved).cast<bool>(); }

 private:
  py::object learner_;
};

}  // namespace autotrainer::bindings
