#pragma once

// A simulated training step, with which tests run the search without torch or real time.

#include <cmath>
#include <functional>
#include <random>

#include "autotrainer/search/store.h"
#include "support.h"

/// A step whose time and gradients follow from its settings, on a clock of its own.
struct Simulation : autotrainer::Subject {
  using Settings = autotrainer::Settings;

  std::function<double(const Settings&)> seconds = [](auto&) { return 0.01; };
  std::function<void(const Settings&, const autotrainer::Probe&, autotrainer::Fingerprint&)> alter =
      [](auto&, auto&, auto&) {};
  double noise = 0;
  double data_share = 0;
  std::mt19937 random;

  autotrainer::SearchSpace space;
  std::string output;
  double now = 0;
  Settings applied;
  int open_trials = 0;

  void apply(const Settings& settings, double /*seconds*/) override {
    ++open_trials;
    applied = settings;
  }
  void undo() override { --open_trials; }

  autotrainer::Fingerprint probe(const autotrainer::Probe& probe) override {
    autotrainer::Fingerprint result{
        .loss = 2,
        .gradients = {{.parameter = "weight", .sums = {3, 4}}, {.parameter = "bias", .sums = {1}}}};
    alter(applied, probe, result);
    advance(1);
    return result;
  }

  double advance(int steps) override {
    const double took =
        steps * seconds(applied) * std::exp(noise * std::normal_distribution()(random));
    now += took;
    return took * data_share;
  }

  void offer(const char* label, bool Settings::* flag, double setup_seconds = 0) {
    space.candidates.push_back({.label = label,
                                .change = [flag](Settings& settings) { settings.*flag = true; },
                                .setup_seconds = setup_seconds});
  }

  /// Fusing and the pool, in that order.
  Simulation() {
    offer("fused optimizer", &Settings::fused_optimizer);
    offer("memory pool", &Settings::memory_pool);
  }

  autotrainer::Report search(double budget = 120) {
    return autotrainer::search_step(*this, space, budget, log_into(output), [this] { return now; });
  }
};
