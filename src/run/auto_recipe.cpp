// Chooses the optimizer and the rate of a run without a search, and logs each choice's reason.

#include "run/auto_recipe.h"

#include <cmath>

#include "autotrainer/run/epoch_loop.h"
#include "base/errors.h"
#include "base/format.h"
#include "base/json.h"

namespace autotrainer {
namespace {

constexpr auto kAskedFor = "it was asked for";

Recipe requested_recipe(const AutoRequest& request) {
  auto recipe = standard_recipe();
  recipe.epochs = request.epochs;
  recipe.weight_decay = request.weight_decay;
  return recipe;
}

FoundRate rate_of_rank_0(const FoundRate& own, const Peers& peers) {
  const auto first = Json::parse(peers.all_gather(dump(Json::array({own.lr, own.reason}))).front());
  return {.lr = first.at(0).get<double>(), .reason = first.at(1).get<std::string>()};
}

}  // namespace

void validate(const AutoRequest& request) {
  validate(LoopOptions{.recipe = {.epochs = request.epochs}});
  require(request.weight_decay >= 0,
          fmt::format("weight_decay is {}. Give 0 or more.", request.weight_decay));
  const double lr = request.lr.value_or(1);
  require(lr > 0 && std::isfinite(lr),
          fmt::format("lr is {}. Give a positive number, or None to find one.", lr));
}

Recipe choose_auto_recipe(const AutoRequest& request, const std::optional<std::string>& optimizer,
                          const std::function<FoundRate(const Recipe&)>& find_lr,
                          const Peers& peers, const Log& log) {
  auto recipe = requested_recipe(request);
  recipe.optimizer = optimizer ? parse_optimizer(*optimizer) : recipe.optimizer;
  log.info(fmt::format("optimizer: {} ({}), with no decay on norms and biases",
                       name_of(recipe.optimizer),
                       optimizer ? kAskedFor : "it suits most models untuned"));
  const auto rate = request.lr ? FoundRate{.lr = *request.lr, .reason = kAskedFor}
                               : rate_of_rank_0(find_lr(recipe), peers);
  log.info(fmt::format("learning rate: {:.3g} ({})", rate.lr, rate.reason));
  recipe.lr = rate.lr;
  return recipe;
}

Recipe adopt_optimizer(const AutoRequest& request, const std::string& name, double lr,
                       const Log& log) {
  log.info(fmt::format("optimizer: your {}, at a rate of {:.3g}", name, lr));
  if (request.weight_decay != AutoRequest().weight_decay) {
    log.warn("weight_decay is ignored: your optimizer has its own");
  }
  auto recipe = requested_recipe(request);
  recipe.lr = lr;
  return recipe;
}

void announce_schedule(bool wanted, std::int64_t steps, const Log& log) {
  if (steps > 0) {
    log.info(fmt::format("schedule: 5% warm-up, then a cosine, over {} steps", steps));
  } else {
    log.info(fmt::format("schedule: none ({})", wanted ? "the loader has no length" : "as asked"));
  }
}

}  // namespace autotrainer
