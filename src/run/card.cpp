// Writes, reads and compares training cards. The JSON keys in this file are a stored format.

#include "autotrainer/run/card.h"

#include <sys/utsname.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "autotrainer/base/build.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/json_file.h"
#include "base/text.h"
#include "plan/config_json.h"
#include "recipe/params_json.h"
#include "search/settings_json.h"

namespace autotrainer {
namespace {

namespace fs = std::filesystem;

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

fs::path folder_of(const fs::path& card) { return resolved(card).parent_path(); }

Json to_json(const Card& card, const fs::path& path) {
  Json run = {{"patience", or_null(card.patience)}};
  visit_run(card, writing_to(run));
  if (!card.ruled_out.empty()) {
    run["ruled_out"] = card.ruled_out;
  }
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

/// Returns a visitor that reads members as `reading_from` does, but refuses a number that its
/// member cannot hold, such as 2.5 epochs.
auto reading_exactly_from(const Json& json) {
  return [&json](const char* name, auto& member) {
    json.at(name).get_to(member);
    require(Json(member) == json.at(name),
            fmt::format("{} cannot be {}", name, first_line(dump(json.at(name)))));
  };
}

std::uint64_t read_seed(const Json& json) {
  const auto text = trim(json.is_number() ? json.dump() : json.get<std::string>());
  std::uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  require(error == std::errc() && end == text.data() + text.size(),
          fmt::format("seed cannot be {}", first_line(dump(json))));
  return seed;
}

Card from_json(const Json& json, const fs::path& path) {
  for (const auto* name : {"recipe", "config"}) {
    require(json.at(name).is_object(), fmt::format("{} is no JSON object", name));
  }
  const auto& run = json.at("run");
  Card card{.source = json.at("source").get<std::string>(),
            .recipe = read_params(json.at("recipe")),
            .seed = read_seed(json.at("seed")),
            .config = read_config(json.at("config"), "its config"),
            .settings = read_settings(json.at("speed_settings"))};
  if (!run.at("patience").is_null()) {
    reading_exactly_from(run)("patience", card.patience.emplace());
  }
  if (const auto workload = json.at("workload").get<std::string>(); !workload.empty()) {
    card.workload = (folder_of(path) / workload).lexically_normal();
  }
  visit_run(card, reading_exactly_from(run));
  card.ruled_out = run.value("ruled_out", TechniqueFilter::Keys());
  visit_curve(card, reading_exactly_from(json.at("curve")));
  json.at("environment").get_to(card.environment);
  json.at("identity").get_to(card.identity);
  require(card.losses.size() == card.scores.size() && card.ranks >= 1 && card.settings.threads >= 1,
          "it has a curve, ranks or threads that no run could have");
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
  const auto text = read_json_text(path, remedy);
  std::string cause;
  int format = 0;
  try {
    const auto json = parse_stored(text);
    reading_exactly_from(json)("format", format);
    if (format <= Card::kFormat) {
      return from_json(json, path);
    }
  } catch (const Json::exception& fault) {
    cause = fault.what();
    cause.erase(0, cause.find(' ') + 1);  // It begins with the library's number for the error.
  } catch (const std::invalid_argument& fault) {
    cause = fault.what();
  }
  require(!cause.empty(),
          fmt::format("{} has format {}, and this release reads up to {}. Upgrade autotrainer.",
                      path.string(), format, Card::kFormat));
  throw std::invalid_argument(fmt::format("{} is no whole training card ({}). {}", path.string(),
                                          first_line(cause), remedy));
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
