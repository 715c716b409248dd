// Holds the rows of a search's report consistent, on seeded random steps, machines and faults.

#include <map>
#include <regex>

#include "catch.h"
#include "simulation.h"

using namespace autotrainer;

namespace {

/// A step with random gains, on a machine with random noise, a busy spell and one random fault.
struct RandomStep : Simulation {
  explicit RandomStep(int seed) {
    random.seed(seed);
    offer("small conv", &Settings::small_conv);
    offer("channels_last", &Settings::channels_last);
    offer("compile", &Settings::cuda_graph, budget * between(0.05, 1));
    noise = between(0.001, 0.5);
    const double step = budget * between(1e-5, 0.1);
    const double busy_from = budget * between(0.01, 2);
    const double busy_until = busy_from * between(1, 3);
    const double slowdown = between(1, 30);
    std::vector<std::pair<bool Settings::*, double>> factors;
    for (const auto flag :
         {&Settings::fused_optimizer, &Settings::memory_pool, &Settings::small_conv,
          &Settings::channels_last, &Settings::cuda_graph}) {
      factors.emplace_back(flag, random() % 2 == 0 ? between(0.96, 1.02) : between(0.6, 1.3));
    }
    const double fault_time = budget * between(0.01, 10);
    const bool is_ctrl_c = random() % 2 == 0;
    seconds = [=, this](const Settings& settings) {
      if (now > fault_time && settings.memory_pool) {
        throw is_ctrl_c ? TrialError::interrupted() : TrialError(Status::out_of_memory, "full");
      }
      double product = step * (now > busy_from && now < busy_until ? slowdown : 1);
      for (const auto& [flag, factor] : factors) {
        product *= settings.*flag ? factor : 1;
      }
      return product;
    };
    const double compiling = budget * between(0.01, 2);
    alter = [=, this](auto& settings, auto&, auto&) { now += settings.cuda_graph ? compiling : 0; };
  }

  /// Returns a number that is uniform on a logarithmic scale.
  double between(double low, double high) {
    return std::exp(std::uniform_real_distribution(std::log(low), std::log(high))(random));
  }

  double budget = 40;
};

/// Returns how a row contradicts itself or the winner, or an empty string.
std::string contradiction(const Trial& row, const Report& report, double budget) {
  const double ratio = row.speedup.value_or(0);
  const bool was_timed = row.status <= Status::unconfirmed;
  if (row.speedup.has_value() != was_timed) {
    return "its status and its ratio disagree on whether it was timed";
  }
  if (row.status != Status::unconfirmed && ratio > report.speedup()) {
    return "it beats the winner";
  }
  if (row.status == Status::faster && ratio <= 1) {
    return "it is faster, and no faster than the baseline";
  }
  if (row.status >= Status::unconfirmed && row.reason.empty()) {
    return "it gives no reason";
  }
  const double baseline_ms = report.trials.front().ms_per_step.value_or(0);
  if (was_timed && row.ms_per_step.value_or(0) * ratio != Approx(baseline_ms)) {
    return "its time does not follow from its ratio";
  }
  static const std::regex figures(R"(about ([\d.]+) s, and ([\d.]+) s of the budget)");
  if (std::smatch found; std::regex_search(row.reason, found, figures)) {
    const double left = std::stod(found[2]);
    if (std::stod(found[1]) <= left || left + 0.1 < budget - report.search_seconds) {
      return "it lacks time that there is";
    }
  }
  return {};
}

}  // namespace

TEST_CASE("the rows of a report never contradict each other") {
  std::map<Status, int> seen;
  for (int seed = 0; seed < 2000; ++seed) {
    RandomStep step(seed);
    const auto report = step.search(step.budget);
    const auto& winner = report.trials.at(report.winner);
    const auto text = report.to_text();
    CAPTURE(seed, text);
    REQUIRE(winner.status == (report.winner == 0 ? Status::baseline : Status::faster));
    REQUIRE(winner.config == report.config);
    REQUIRE(report.break_even_steps().has_value() == (report.winner != 0));
    for (const auto& row : report.trials) {
      CAPTURE(row.label);
      const auto fault = contradiction(row, report, step.budget);
      CAPTURE(fault);
      REQUIRE(fault.empty());
      ++seen[row.status];
    }
  }
  for (const auto status : {Status::faster, Status::not_faster, Status::unconfirmed,
                            Status::out_of_memory, Status::skipped, Status::interrupted}) {
    CHECK(seen[status] > 20);
  }
}
