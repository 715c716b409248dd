// Writes, reads and compares training cards. The JSON keys in this file are a stored format.

#include "autotrainer/run/card.h"

#include <sys/utsname.h>

#include <algorithm>
#include <cmath>

#include "autotrainer/base/build.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/text.h"
#include "plan/config_json.h"
#include "recipe/params_json.h"
#include "search/settings_json.h"

namespace autotrainer {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t kMostCardBytes = 64 << 20;
constexpr int kMostCardDepth = 8;

void visit_run(auto& card, auto visit) {
  visit("epochs", card.epochs);
  visit("min_delta", card.min_delta);
  visit("loss", card.loss);
  visit("metric", card.metric);
  visit("direction", card.direction);
  visit("lr_scaling", card.lr_scaling);
  visit("resumable", card.resumable);
  visit("autotuned", card.autotuned);
  visit("ranks", card.ranks);
}

void visit_curve(auto& card, auto visit) {
  visit("training_loss", card.losses);
  visit("validation", card.scores);
  visit("best_epoch", card.best_epoch);
}

fs::path folder_of(const fs::path& card) {
  return fs::weakly_canonical(fs::absolute(card)).parent_path();
}

Json to_json(const Card& card, const fs::path& path) {
  Json run = {{"patience", or_null(card.patience)}};
  visit_run(card, writing_to(run));
  Json curve;
  visit_curve(card, writing_to(curve));
  auto config = write_config(card.config);
  if (card.source != "config") {  // The other sections would hold defaults that it did not use.
    config = Json{{"distributed", config.at("distributed")}};
  }
  return {{"format", Card::kFormat},
          {"source", card.source},
          {"workload", card.workload.lexically_relative(folder_of(path)).string()},
          {"recipe", write_params(card.recipe)},
          {"seed", std::to_string(card.seed)},  // Many JSON tools would round it.
          {"run", run},
          {"config", config},
          {"speed_settings", write_settings(card.settings)},
          {"environment", card.environment},
          {"curve", curve},
          {"identity", card.identity}};
}

Card from_json(const Json& json, const fs::path& path) {
  const auto& run = json.at("run");
  Card card{.source = json.at("source").get<std::string>(),
            .recipe = read_params(json.at("recipe")),
            .seed = Json::parse(json.at("seed").get<std::string>()).get<std::uint64_t>(),
            .config = read_config(json.at("config"), path.string()),
            .settings = read_settings(json.at("speed_settings"))};
  if (!run.at("patience").is_null()) {
    card.patience = run.at("patience").get<int>();
  }
  if (const auto workload = json.at("workload").get<std::string>(); !workload.empty()) {
    card.workload = (folder_of(path) / workload).lexically_normal();
  }
  visit_run(card, reading_from(run));
  visit_curve(card, reading_from(json.at("curve")));
  json.at("environment").get_to(card.environment);
  json.at("identity").get_to(card.identity);
  require(card.losses.size() == card.scores.size() && card.ranks >= 1 && card.settings.threads >= 1,
          path.string() + " has a curve, ranks or threads that no run could have. Restore it.");
  return card;
}

std::string describe_curves(const Card& card, const Card& rerun) {
  const auto shared = std::min(card.losses.size(), rerun.losses.size());
  std::string text;
  double largest = 0;
  for (std::size_t i = 0; i < shared; ++i) {
    largest = std::max(largest, std::abs(card.scores[i] - rerun.scores[i]));
    if (text.empty() && (card.losses[i] != rerun.losses[i] || card.scores[i] != rerun.scores[i])) {
      text = fmt::format("from epoch {} on, where the training loss was {} and is {}", i + 1,
                         card.losses[i], rerun.losses[i]);
    }
  }
  text = text.empty() ? "in its length"
                      : fmt::format("{}; the scores differ by up to {:.3g}", text, largest);
  if (card.losses.size() != rerun.losses.size()) {
    text += fmt::format("; it had {} and has {}", count_of(std::ssize(card.losses), "epoch"),
                        rerun.losses.size());
  }
  return "the curve differs " + text;
}

}  // namespace

void Card::set_curve(const Position& position) {
  losses = position.losses;
  scores = position.scores;
  best_epoch = position.best_epoch;
}

std::map<std::string, std::string> environment_of(const std::optional<Gpu>& gpu) {
  const auto machine = detect();
  utsname system{};
  ::uname(&system);
  std::map<std::string, std::string> facts = {
      {"autotrainer", this_build().version},
      {"torch", this_build().torch},
      {"system", fmt::format("{} {}", system.sysname, system.machine)},
      {"cpu", trim(fmt::format("{} {}", machine.cpu.model, machine.cpu.vector_isa))},
      {"device", gpu ? gpu->name : "CPU"}};
  if (gpu) {
    facts["driver"] = machine.driver.version;
  }
  return facts;
}

void write_card(const Card& card, const fs::path& path, const Log& log) {
  if (path.empty()) {
    return;
  }
  try {
    write_file(path, dump(to_json(card, path)) + "\n");
    log.info("wrote the training card " + path.string());
  } catch (const std::exception& error) {
    log.warn(fmt::format("the training card was not written: {}", error.what()));
  }
}

Card read_card(const fs::path& path) {
  const auto remedy = "Give a card that fit or train wrote.";
  std::error_code error;
  const auto text = fs::file_size(path, error) <= kMostCardBytes ? read_file(path) : std::nullopt;
  require(text.has_value(), fmt::format("{} is no file of up to {} that can be read. {}",
                                        path.string(), format_bytes(kMostCardBytes), remedy));
  try {
    const auto json =
        Json::parse(text.value_or(""), [&](int depth, auto /*event*/, Json& /*value*/) {
          require(depth <= kMostCardDepth,
                  fmt::format("{} is nested too deeply. {}", path.string(), remedy));
          return true;
        });
    const auto format = json.at("format").get<int>();
    require(format <= Card::kFormat,
            fmt::format("{} has format {}, and this release reads up to {}. Upgrade autotrainer.",
                        path.string(), format, Card::kFormat));
    return from_json(json, path);
  } catch (const Json::exception& fault) {
    const std::string_view cause = fault.what();
    throw std::invalid_argument(fmt::format("{} is no whole training card ({}). {}", path.string(),
                                            first_line(cause.substr(cause.find(' ') + 1)), remedy));
  }
}

bool has_same_device(const Card& card, const std::map<std::string, std::string>& environment) {
  const auto shares = [&](const char* key) {
    return card.environment.contains(key) && card.environment.at(key) == environment.at(key);
  };
  return shares("device") && (environment.at("device") != "CPU" || shares("cpu"));
}

std::string Reproduction::text() const {
  auto lines = differences;
  if (lines.empty()) {
    lines.emplace_back("the environment, the settings, the model and the data are the card's");
  }
  lines.push_back(curve);
  return join(lines, "\n");
}

Reproduction compare(const Card& card, const Card& rerun) {
  Reproduction result{.exact = card.losses == rerun.losses && card.scores == rerun.scores};
  const auto add_changes = [&](const Json& before, const Json& now) {
    for (const auto& entry : before.items()) {
      if (const auto value = now.value(entry.key(), Json()); value != entry.value()) {
        result.differences.push_back(
            fmt::format("{} was {} and is {}", entry.key(), dump(entry.value()), dump(value)));
      }
    }
  };
  add_changes(card.environment, rerun.environment);
  add_changes({{"ranks", card.ranks}}, {{"ranks", rerun.ranks}});
  add_changes(write_settings(card.settings), write_settings(rerun.settings));
  for (const auto& line : differences(card.identity, rerun.identity)) {
    result.differences.push_back("the card is of " + line);
  }
  result.curve = result.exact ? fmt::format("the curve is reproduced exactly, over {}",
                                            count_of(std::ssize(card.losses), "epoch"))
                              : describe_curves(card, rerun);
  return result;
}

}  // namespace autotrainer
