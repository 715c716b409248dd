// Implements what only a replay does: checking its arguments, and comparing it with its card.

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "base/format.h"
#include "base/text.h"
#include "run/run.h"
#include "run/run_files.h"

namespace autotrainer {
namespace {

/// Returns the optional arguments that a replay of this kind of card has a use for.
std::set<std::string> arguments_for(const std::string& source) {
  constexpr std::array<std::string_view, 3> kSources = {"fit", "train", "config"};
  const std::array<std::set<std::string>, 3> arguments = {
      {{"loss", "metric"}, {"loss", "optimizer"}, {"workload"}}};
  return arguments.at(choose("kind of card", source, kSources));
}

/// Returns whether the card's run had a loss, metric or optimizer that a card cannot hold.
bool had_its_own(const Card& card, const std::string& argument) {
  const Params stored = {{"loss", card.loss}, {"metric", card.metric}};
  const auto& values = argument == "optimizer" ? card.recipe : stored;
  return values.contains(argument) && values.at(argument) == Value(Card::kFunction);
}

void check_replay(const ReplayRequest& request, const Log& log) {
  const auto& card = request.card;
  auto given = request.given;
  const bool has_model = given.erase("model") > 0;
  if (!request.workload.empty()) {
    given.insert("workload");
  }
  const auto used = arguments_for(card.source);
  std::vector<std::string> ignored;
  std::ranges::set_difference(given, used, std::back_inserter(ignored));
  if (!ignored.empty()) {
    log.warn(fmt::format("ignored: {} (a {} card takes none)", join(ignored, ", "), card.source));
  }
  require(card.source != "config" || !has_model,
          "The card is of a workload, which makes its own model. Pass none.");
  require(card.source == "config" || has_model,
          fmt::format("The card was written by {}(), and names no workload. In Python, call "
                      "autotrainer.replay(card, model, train_loader, val_loader).",
                      card.source));
  for (const auto& argument : used) {
    require(given.contains(argument) || !had_its_own(card, argument),
            fmt::format("The card's run had its own {0}. Pass it again, as {0}=.", argument));
  }
}

}  // namespace

Run::Run(const ReplayRequest& request, Log log, bool progress_bar)
    : card_(request.card),
      options_{.progress_bar = progress_bar},
      log_(std::move(log)),
      original_(request.card) {
  check_replay(request, log_);
  card_.config = without_files(card_.config);
  if (!request.workload.empty()) {
    card_.workload = std::filesystem::weakly_canonical(std::filesystem::absolute(request.workload));
  }
}

Reproduction Run::compare_with_original() const {
  auto result = compare(original_.value_or(card_), card_);
  for (const auto& line : split(result.text(), '\n')) {
    log_.info(line);
  }
  return result;
}

}  // namespace autotrainer
