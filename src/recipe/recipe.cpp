// Turns searched parameters into a recipe, and computes its schedule and the scaling of its rate.

#include "autotrainer/recipe/recipe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <vector>

#include "base/errors.h"
#include "base/format.h"
#include "base/text.h"

namespace autotrainer {
namespace {

constexpr std::array<std::string_view, 3> kOptimizers = {"adamw", "adam", "sgd"};
constexpr std::array<std::string_view, 3> kSchedules = {"constant", "cosine", "onecycle"};
constexpr std::array<std::string_view, 10> kKeys = {
    "lr",          "weight_decay", "optimizer", "batch_size",      "scheduler",
    "warmup_frac", "grad_clip",    "epochs",    "label_smoothing", "aug_strength"};

double half_cosine(double from, double to, double progress) {
  return to + ((from - to) * (1 + std::cos(std::numbers::pi * std::clamp(progress, 0.0, 1.0))) / 2);
}

class Reader {
 public:
  explicit Reader(const Params& params) : params_(params) {
    for (const auto& [name, value] : params) {
      const auto known = kKeys.at(choose("key of the search space", name, kKeys));
      require(known == name, fmt::format("The search space has '{}'. Write '{}'.", name, known));
    }
  }

  double number(const std::string& name, double fallback, double least, double most) const {
    if (!params_.contains(name)) {
      return fallback;
    }
    const double value = number_in(name, params_.at(name));
    require(value >= least && value <= most,
            fmt::format("{} is {}. Give a number from {:g} to {:g}.", name, value, least, most));
    return value;
  }

  int count(const std::string& name) const {
    const double value = number(name, 0, 1, 1e9);
    require(value == std::floor(value), fmt::format("{} is {}. Give whole numbers.", name, value));
    return static_cast<int>(value);
  }

  std::string text(const std::string& name, const char* fallback) const {
    return params_.contains(name) ? to_text(params_.at(name)) : fallback;
  }

 private:
  const Params& params_;
};

}  // namespace

std::string to_text(const Value& value) {
  const auto* number = std::get_if<double>(&value);
  return number != nullptr ? fmt::format("{:.3g}", *number)
                           : std::visit([](auto& v) { return fmt::format("{}", v); }, value);
}

std::string to_text(const Params& params) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : params) {
    parts.push_back(fmt::format("{}={}", name, to_text(value)));
  }
  return join(parts, " ");
}

double number_in(const std::string& name, const Value& value) {
  require(!std::holds_alternative<std::string>(value),
          fmt::format("{} is '{}'. Give a number.", name, to_text(value)));
  const auto* whole = std::get_if<std::int64_t>(&value);
  return whole != nullptr ? static_cast<double>(*whole) : std::get<double>(value);
}

OptimizerKind parse_optimizer(std::string_view name) {
  return static_cast<OptimizerKind>(choose("optimizer", name, kOptimizers));
}

std::string_view name_of(OptimizerKind kind) {
  return kOptimizers.at(static_cast<std::size_t>(kind));
}

double Recipe::lr_factor(std::int64_t step, std::int64_t steps) const {
  const auto now = static_cast<double>(step);
  const auto all = static_cast<double>(std::max<std::int64_t>(1, steps));
  if (scheduler == Schedule::onecycle) {  // With the shape of torch's OneCycleLR.
    const double peak = (warmup_frac > 0 ? warmup_frac : 0.3) * all;
    return now < peak ? half_cosine(1.0 / 25, 1, now / peak)
                      : half_cosine(1, 4e-6, (now - peak) / std::max(1.0, all - peak));
  }
  const double warmup = std::ceil(warmup_frac * all);
  if (now < warmup) {
    return (now + 1) / warmup;
  }
  return scheduler == Schedule::cosine
             ? half_cosine(1, 0, (now - warmup) / std::max(1.0, all - warmup))
             : 1;
}

Recipe standard_recipe() { return {.scheduler = Schedule::cosine, .warmup_frac = 0.05}; }

std::string lone_samples(std::int64_t samples, std::int64_t batch_size, int ranks) {
  const auto rest = batch_size > 0 ? samples % (batch_size * ranks) : 0;
  return rest > 0 && rest / 2 < ranks && rest < samples
             ? fmt::format("each epoch leaves out its last {} samples, too few for batch norm",
                           rest)
             : "";
}

bool must_drop_last(std::int64_t samples, std::int64_t batch_size, int ranks, const Log& log) {
  const auto reason = lone_samples(samples, batch_size, ranks);
  if (!reason.empty()) {
    log.info(reason);
  }
  return !reason.empty();
}

void announce(const Shortcuts& shortcuts, const Log& log) {
  std::vector<std::string> names;
  for (const auto& [is_taken, name] :
       {std::pair(shortcuts.native_loader, "the native loader"),
        std::pair(shortcuts.fused_optimizer, "a fused optimizer"),
        std::pair(shortcuts.fresh_workers, "new workers for each epoch, so that it can resume")}) {
    if (is_taken) {
      names.emplace_back(name);
    }
  }
  if (!names.empty()) {
    log.info("the training loop uses " + join(names, ", "));
  }
}

double lr_scale(const Problem& problem, OptimizerKind optimizer, std::int64_t batch_size) {
  constexpr double kReferenceBatch = 32;
  if (!problem.scales_lr || batch_size == 0) {
    return 1;
  }
  const double ratio = static_cast<double>(batch_size) / kReferenceBatch;
  return optimizer == OptimizerKind::sgd ? ratio : std::sqrt(ratio);
}

Recipe recipe_from(const Params& params, const Problem& problem, int ranks) {
  constexpr double kHuge = 1e12;
  const Reader read(params);
  Recipe recipe;
  recipe.optimizer = parse_optimizer(read.text("optimizer", "adamw"));
  recipe.scheduler =
      static_cast<Schedule>(choose("scheduler", read.text("scheduler", "constant"), kSchedules));
  recipe.weight_decay = read.number("weight_decay", recipe.weight_decay, 0, kHuge);
  recipe.batch_size = read.count("batch_size");
  recipe.epochs = read.count("epochs");
  recipe.warmup_frac = read.number("warmup_frac", 0, 0, 1);
  recipe.grad_clip = read.number("grad_clip", 0, 0, kHuge);
  recipe.label_smoothing = read.number("label_smoothing", 0, 0, 1);
  recipe.aug_strength = read.number("aug_strength", 0, 0, 1);
  const double plain = recipe.lr / lr_scale(problem, recipe.optimizer, problem.batch_size);
  const auto batch = recipe.batch_size > 0 ? recipe.batch_size : problem.batch_size;
  recipe.lr =
      read.number("lr", plain, 0, kHuge) * lr_scale(problem, recipe.optimizer, batch * ranks);
  return recipe;
}

}  // namespace autotrainer
