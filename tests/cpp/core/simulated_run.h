#pragma once

// A simulated training run, which drives LiveRun as a language's hooks do, on a clock of its own.

#include <cmath>
#include <functional>
#include <random>

#include "search/live/live_run.h"
#include "support.h"

/// Offers the candidate that switches a key on.
inline autotrainer::Candidate offer_of(const std::string& key, autotrainer::SiteKind site,
                                       autotrainer::Part part, autotrainer::Prior prior = {}) {
  using autotrainer::SiteKind;
  return {.label = key,
          .change = [key](autotrainer::Settings& settings) { settings.set(key); },
          .key = key,
          .prior = prior,
          .part = part,
          .site = site,
          .needs_check = site == SiteKind::model || site == SiteKind::optimizer};
}

/// A loop with a loader, a model and an optimizer. A technique's factor multiplies its part's time.
struct SimulatedRun {
  using Phase = autotrainer::Phase;
  using Part = autotrainer::Part;
  using Settings = autotrainer::Settings;
  using SiteId = autotrainer::SiteId;
  using SiteKind = autotrainer::SiteKind;

  struct Stepper {
    SiteId site = 0;
    std::int64_t rest = 0;
    std::int64_t skipped = 0;
  };

  double data_seconds = 0.001;
  double model_seconds = 0.007;
  double update_seconds = 0.002;
  double noise = 0;
  std::function<double()> slowdown = [] { return 1.0; };
  std::map<std::string, double> factors;
  std::function<void(const Settings&, autotrainer::Fingerprint&)> alter = [](auto&, auto&) {};
  autotrainer::SearchSpace space;
  autotrainer::LiveOptions options{.cache = autotrainer::Cache::off};
  std::mt19937 random;

  std::optional<autotrainer::LiveRun> run;
  std::string output;
  double now = 0;
  double stock_now = 0;  ///< How long the same steps would have taken in stock.
  int told_steps = 0;
  std::map<std::string, int> passes;  ///< The checks of each technique so far.
  std::set<std::string> used_unchecked;
  SiteId process = 0;
  SiteId loader = 0;
  SiteId model = 0;
  Stepper optimizer;

  SimulatedRun() {
    space.candidates = {offer_of("native_loader", SiteKind::loader, Part::data),
                        offer_of("fused_optimizer", SiteKind::optimizer, Part::update),
                        offer_of("channels_last", SiteKind::model, Part::model, {.gain = 0.2}),
                        offer_of("memory_pool", SiteKind::process, Part::step, {.warm_up = 1})};
  }

  void start(const std::optional<autotrainer::RankStore>& store = {}) {
    run.emplace(options, log_into(output), [this] { return now; });
    if (store) {
      run->join(*store);
    }
    process = run->add_site(SiteKind::process, "process", "process", space);
    loader = run->add_site(SiteKind::loader, "loader", "loader", space);
    model = run->add_site(SiteKind::model, "model", "model", space);
    optimizer.site = run->add_site(SiteKind::optimizer, "optimizer", "optimizer", space);
  }

  autotrainer::LiveRun& live() {
    if (!run) {
      start();
    }
    return run.value();  // NOLINT(bugprone-unchecked-optional-access)
  }

  bool is_on(const std::string& key) { return live().report().config.has(key); }

  double factor_of(const Settings& settings) const {
    double product = 1;
    for (const auto& [key, factor] : factors) {
      product *= settings.has(key) ? factor : 1;
    }
    return product;
  }

  void spend(SiteId site, double seconds) {
    const auto& settings = live().orders(site).settings;
    for (const auto& candidate : space.candidates) {
      if (candidate.needs_check && settings.has(candidate.key) && passes[candidate.key] < 2) {
        used_unchecked.insert(candidate.key);
      }
    }
    const double stock =
        seconds * slowdown() * std::exp(noise * std::normal_distribution()(random));
    stock_now += stock;
    now += stock * factor_of(settings) * factor_of(live().orders(process).settings);
  }

  void check(SiteId site, double seconds) {
    const auto probe = [&](const Settings& settings, const autotrainer::Probe& /*how*/) {
      autotrainer::Fingerprint result{.gradients = {{.parameter = "weight", .sums = {3, 4}}}};
      for (const auto& candidate : space.candidates) {
        const bool is_new = settings.has(candidate.key) && passes[candidate.key]++ == 0;
        now += is_new ? candidate.setup_seconds : 0;
      }
      now += seconds;
      alter(settings, result);
      return result;
    };
    live().enter(Phase::tuner);
    live().check(site, probe, {{.gradients = {{.parameter = "weight", .sums = {3, 4}}}}});
    live().enter(Phase::other);
  }

  void fetch() {
    const auto before = live().enter(Phase::data);
    const auto used = live().orders(loader).settings;
    spend(loader, data_seconds);
    live().end_batch(loader, used, before);
  }

  void compute(SiteId site, double work = 1) {
    const auto before = live().enter(Phase::forward);
    spend(site, model_seconds * work / 3);
    live().end_call(site, 1000 * work, before);
    live().enter(Phase::backward);
    spend(site, model_seconds * work * 2 / 3);
    check(site, model_seconds * work);
  }

  void update(Stepper& stepper) {
    check(stepper.site, update_seconds / 10);
    live().enter(stepper.rest == 0 ? Phase::update : Phase::other);
    spend(stepper.site, update_seconds);
    live().enter(Phase::other);
    if (stepper.rest > 0) {
      --stepper.rest;
      ++stepper.skipped;
      return;
    }
    ++told_steps;
    stepper.rest = live().end_step(stepper.site, std::exchange(stepper.skipped, 0));
  }

  void step(double work = 1) {
    fetch();
    compute(model, work);
    update(optimizer);
  }

  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      step();
    }
  }

  void train_for(double stock_seconds) {
    while (stock_now < stock_seconds) {
      step();
    }
  }

  double speedup() const { return stock_now / now; }

  autotrainer::Report finish(bool is_complete = true) {
    live().count(optimizer.site, std::exchange(optimizer.skipped, 0));
    return live().finish(is_complete);
  }
};
