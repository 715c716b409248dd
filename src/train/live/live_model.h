#pragma once

// A C++ model whose techniques change during the run, and which can repeat a recorded call.

#include <memory>
#include <optional>

#include "autotrainer/search/experiment.h"
#include "autotrainer/train/model.h"
#include "search/tuner/site.h"
#include "speed/snapshot.h"

namespace autotrainer {

class LiveModel {
 public:
  LiveModel(const Model& model, SiteId site);

  SiteId site() const { return site_; }
  const Model& plain() const { return plain_; }
  /// Returns the model under its present settings.
  std::shared_ptr<const Model> current() const { return current_; }
  void apply(const Settings& settings);

  /// Keeps what a repeat of the call that is about to run needs, unless one is kept already.
  /// Returns whether it is this one.
  bool record_input(const at::Tensor& input);
  void record_output(const at::Tensor& output);
  /// Returns whether a call has been recorded with the gradient that reached its output.
  bool has_recording() const { return recording_ && recording_->gradient.defined(); }
  void drop_recording() { recording_.reset(); }

  /// Returns what the run itself has computed for the recorded call, if no other call or clipping
  /// has changed the gradients since.
  Fingerprint recorded() const;
  /// Repeats the recorded call under other settings, and undoes it.
  Fingerprint repeat(const Settings& settings, const Probe& probe) const;

 private:
  struct Recording {
    at::Tensor input;
    Snapshot before;  ///< The buffers and the random generators.
    std::vector<GradientSketch> values = {};
    at::Tensor gradient = {};
  };

  std::vector<GradientSketch> values_after(const at::Tensor& output) const;

  Model plain_;
  SiteId site_;
  Settings settings_;
  bool had_channels_last_;
  std::shared_ptr<const Model> current_;
  std::shared_ptr<Recording> recording_;
};

}  // namespace autotrainer
