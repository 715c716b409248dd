// Runs the search for faster settings on all ranks in lockstep: rank 0 decides, and the others
// repeat each of its calls.

#include "search/joint_search.h"

#include <algorithm>
#include <limits>

#include "base/format.h"
#include "base/text.h"
#include "search/settings_json.h"
#include "system/interrupt.h"

namespace autotrainer {
namespace {

// Only rank 0's clock ends a trial, between two calls. A rank that stopped a step earlier than the
// others would leave them waiting in any collective of the model's own.
constexpr double kNoLimitOfItsOwn = std::numeric_limits<double>::infinity();

// The ranks exchange two messages for each call of a Subject: rank 0's command, then the outcomes.

Json send_order(const Peers& peers, const Json& order) {
  return Json::parse(peers.all_gather(dump(order)).front());
}

/// Wraps rank 0's subject, and has the other ranks repeat each call on theirs.
class Leader final : public Subject {
 public:
  Leader(const Peers& peers, Subject& own) : peers_(peers), own_(own) {}

  void apply(const Settings& settings, double /*seconds*/) override {
    const Json order = {{"call", "apply"}, {"to", write_settings(settings)}};
    together(order, [&] { own_.apply(settings, kNoLimitOfItsOwn); });
  }

  /// Returns rank 0's fingerprint, on which parity is judged. The other ranks only have to stay
  /// finite.
  Fingerprint probe(const Probe& probe) override {
    Fingerprint fingerprint;
    const Json order = {
        {"call", "probe"}, {"quiet", probe.without_dropout}, {"noise", probe.weight_noise}};
    for (const auto& outcome : together(order, [&] { fingerprint = own_.probe(probe); })) {
      fingerprint.loss = outcome.value("finite", true) ? fingerprint.loss : std::nan("");
    }
    return fingerprint;
  }

  double advance(int steps) override {
    double waited = 0;
    const Json order = {{"call", "advance"}, {"steps", steps}};
    for (const auto& outcome : together(order, [&] { waited = own_.advance(steps); })) {
      waited = std::max(waited, outcome.value("waited", 0.0));
    }
    return waited;
  }

  Timing assess(const Timing& clocked) override { return own_.assess(clocked); }

  void undo() override {
    together({{"call", "undo"}}, [&] { own_.undo(); });
  }

  TrialError explain(const std::exception_ptr& error) override { return own_.explain(error); }

 private:
  std::vector<Json> together(const Json& order, const std::function<void()>& own_part) const {
    send_order(peers_, order);
    try {
      own_part();
    } catch (const std::exception&) {
      peers_.all_gather("{}");
      throw;
    }
    std::vector<Json> outcomes;
    for (const auto& message : peers_.all_gather("{}")) {
      const auto& outcome = outcomes.emplace_back(Json::parse(message));
      if (outcome.contains("error")) {
        throw TrialError(
            outcome.at("status").get<Status>(),
            fmt::format("rank {}: {}", outcomes.size() - 1, outcome["error"].get<std::string>()));
      }
    }
    return outcomes;
  }

  const Peers& peers_;
  Subject& own_;
};

Json carry_out(const Json& order, Subject& subject) {
  auto outcome = Json::object();
  if (order["call"] == "undo") {
    subject.undo();
  } else if (InterruptGuard::interrupted()) {
    throw TrialError::interrupted();
  } else if (order["call"] == "apply") {
    subject.apply(read_settings(order["to"]), kNoLimitOfItsOwn);
  } else if (order["call"] == "probe") {
    const Probe probe{.without_dropout = order["quiet"], .weight_noise = order["noise"]};
    outcome["finite"] = subject.probe(probe).finite();
  } else {
    outcome["waited"] = subject.advance(order["steps"]);
  }
  return outcome;
}

Report follow(const Peers& peers, Subject& subject) {
  for (;;) {
    const auto order = send_order(peers, {});
    if (order.contains("report")) {
      return Report::from_json(order["report"]);
    }
    if (order.contains("error")) {
      throw std::runtime_error("The search has failed: " + order["error"].get<std::string>());
    }
    Json outcome;
    try {
      outcome = carry_out(order, subject);
    } catch (const std::exception&) {
      const auto error = subject.explain(std::current_exception());
      outcome = {{"status", error.status()}, {"error", error.what()}};
    }
    peers.all_gather(dump(outcome));
  }
}

}  // namespace

Report search_jointly(const Peers& peers, Subject& subject, const SearchSpace& space,
                      const SearchOptions& options, const Log& log, Clock clock) {
  if (peers.size == 1) {
    return search_cached(subject, space, options, log, std::move(clock));
  }
  const InterruptGuard interrupt;  // Ctrl-C must not land between a command and its outcome.
  if (peers.rank != 0) {
    return follow(peers, subject);
  }
  Leader leader(peers, subject);
  Report report;
  try {
    report = search_cached(leader, space, options, log, std::move(clock));
  } catch (const std::exception& error) {
    send_order(peers, {{"error", first_line(error.what())}});
    throw;
  }
  send_order(peers, {{"report", report.to_json()}});
  return report;
}

}  // namespace autotrainer
