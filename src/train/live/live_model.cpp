// Switches a C++ model's techniques, records one of its calls, and repeats that call for a check.

#include "train/live/live_model.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/module.h>

#include "plan/technique.h"
#include "speed/probe.h"
#include "train/modes.h"
#include "train/undo.h"

namespace autotrainer {
namespace {

NamedTensors trainable_parameters(const Model& model) {
  auto parameters = model.named_parameters();
  std::erase_if(parameters, [](auto& named) { return !named.second.requires_grad(); });
  return parameters;
}

}  // namespace

LiveModel::LiveModel(const Model& model, SiteId site)
    : plain_(model.with(std::shared_ptr<Parallel>())),
      site_(site),
      had_channels_last_(is_channels_last(model.named_parameters())),
      current_(std::make_shared<Model>(plain_)) {}

void LiveModel::apply(const Settings& settings) {
  auto own = only_of(SiteKind::model, settings);
  own.channels_last &= !had_channels_last_;
  if (own == settings_) {
    return;
  }
  if (settings_.channels_last && !own.channels_last) {
    set_channels_last(plain_.named_parameters(), false);
  }
  settings_ = own;
  current_ = std::make_shared<Model>(plain_.with(own));
}

bool LiveModel::record_input(const at::Tensor& input) {
  if (recording_ || !at::GradMode::is_enabled()) {
    return false;
  }
  auto tensors = plain_.ptr()->buffers();
  tensors.push_back(input.new_empty({0}));  // This brings in the generator of its device.
  recording_ = std::make_shared<Recording>(
      Recording{.input = input.detach().clone(), .before = Snapshot(tensors)});
  return true;
}

std::vector<GradientSketch> LiveModel::values_after(const at::Tensor& output) const {
  auto values = plain_.ptr()->named_buffers().pairs();
  values.emplace_back("the output", output);
  return sketch_values(values);
}

void LiveModel::record_output(const at::Tensor& output) {
  if (!recording_ || !output.requires_grad()) {
    recording_.reset();
    return;
  }
  recording_->values = values_after(output);
  output.register_hook([held = std::weak_ptr(recording_)](const at::Tensor& gradient) {
    if (const auto recording = held.lock(); recording && gradient.defined()) {
      recording->gradient = gradient.detach().clone();
    }
  });
}

Fingerprint LiveModel::recorded() const {
  return {.gradients = sketch_gradients(trainable_parameters(plain_)),
          .values = recording_->values};
}

Fingerprint LiveModel::repeat(const Settings& settings, const Probe& probe) const {
  const Undo undo(plain_);
  const at::AutoGradMode grad_mode(true);
  recording_->before.rewind();
  if (probe.without_dropout) {
    switch_off_dropout(plain_);
  }
  auto gradients = trainable_parameters(plain_);
  perturb(gradients, probe.weight_noise);
  auto backend = current_backend();
  backend.tf32 = settings.tf32;
  apply_backend(backend);
  const auto output = plain_.without_fallback()
                          .with(only_of(SiteKind::model, settings))
                          .forward(recording_->input.clone());
  std::vector<at::Tensor> parameters;
  parameters.reserve(gradients.size());
  for (const auto& [name, parameter] : gradients) {
    parameters.push_back(parameter);
  }
  // This accumulates nothing, so no rank is sent a gradient. A graph that the module has kept from
  // an earlier call must stay whole.
  const auto found = torch::autograd::grad({output}, parameters, {recording_->gradient},
                                           /*retain_graph=*/true, /*create_graph=*/false,
                                           /*allow_unused=*/true);
  for (std::size_t i = 0; i < found.size(); ++i) {
    gradients[i].second = found[i];
  }
  return {.gradients = sketch_values(gradients),
          .drew_random_numbers = recording_->before.drew_random_numbers(),
          .values = values_after(output)};
}

}  // namespace autotrainer
