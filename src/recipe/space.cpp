// Checks search spaces, builds the default one, and draws quasi-random points from them.

#include "autotrainer/recipe/space.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "autotrainer/plan/data_split.h"
#include "base/errors.h"
#include "base/format.h"
#include "base/text.h"

namespace autotrainer {
namespace {

using Kind = Dimension::Kind;

constexpr std::array<std::string_view, 4> kKinds = {"loguniform", "uniform", "int", "categorical"};

Value value_at(const Dimension& dimension, double unit) {
  const auto& [kind, low, high, choices] = dimension;
  const auto pick = [&](double count) { return std::min(std::floor(unit * count), count - 1); };
  if (kind == Kind::categorical) {
    return choices.at(static_cast<std::size_t>(pick(static_cast<double>(choices.size()))));
  }
  if (kind == Kind::integer) {
    return static_cast<std::int64_t>(low + pick(high - low + 1));
  }
  return std::clamp(
      kind == Kind::uniform ? std::lerp(low, high, unit) : low * std::pow(high / low, unit), low,
      high);
}

std::vector<Value> extremes_of(const Dimension& dimension) {
  return dimension.kind == Kind::categorical
             ? dimension.choices
             : std::vector{value_at(dimension, 0), value_at(dimension, 1)};
}

/// Returns the loader's batch size, and two and four times that while enough steps are left.
std::vector<Value> batch_sizes(const Problem& problem) {
  constexpr std::int64_t kLeastSteps = 8;
  std::vector<Value> sizes = {problem.batch_size};
  for (const auto size : {2 * problem.batch_size, 4 * problem.batch_size}) {
    if (problem.samples >= kLeastSteps * size) {
      sizes.emplace_back(size);
    }
  }
  return sizes;
}

Params within(const Space& space, Params params) {
  std::erase_if(params, [&](auto& entry) { return !space.contains(entry.first); });
  return params;
}

}  // namespace

Kind parse_kind(std::string_view name) {
  return static_cast<Kind>(choose("kind of range", name, kKinds));
}

std::string_view name_of(Kind kind) { return kKinds.at(static_cast<std::size_t>(kind)); }

std::string to_text(const Space& space) {
  std::string text;
  for (const auto& [name, dimension] : space) {
    text += fmt::format("{} {}", name, name_of(dimension.kind));
    for (const auto& value : extremes_of(dimension)) {
      text.append(" ").append(to_text(value));
    }
    text += '\n';
  }
  return text;
}

void validate(const std::string& name, const Dimension& dimension) {
  const auto& [kind, low, high, choices] = dimension;
  if (kind == Kind::categorical) {
    require(!choices.empty(), name + " has no choices. Give at least one.");
    return;
  }
  const auto refusal = [&](const char* remedy) {
    return fmt::format("{} runs from {} to {}. {}", name, dimension.low, dimension.high, remedy);
  };
  require(low <= high && std::abs(low) < 1e15 && std::abs(high) < 1e15,
          refusal("Give two finite numbers, the lower first."));
  require(kind != Kind::loguniform || low > 0, refusal("A loguniform range must be positive."));
  require(kind != Kind::integer || (low == std::floor(low) && high == std::floor(high)),
          refusal("An int range needs whole numbers."));
}

void validate(const Space& space, const Problem& problem) {
  require(!space.empty(), "The search space is empty. Give a range, or leave it out.");
  for (const auto& [name, dimension] : space) {
    validate(name, dimension);
    for (const auto& value : extremes_of(dimension)) {
      recipe_from({{name, value}}, problem);
    }
    const bool is_whole = dimension.kind == Kind::integer || dimension.kind == Kind::categorical;
    require(is_whole || (name != "batch_size" && name != "epochs"),
            name + " must be whole. Give it an int or a categorical range.");
  }
  const auto needs = [&](const std::string& name, bool condition, const char* what) {
    require(condition || !space.contains(name),
            fmt::format("{} needs {}. Leave it out of the search space.", name, what));
  };
  needs("batch_size", problem.resizable, "a plain DataLoader with a batch_size");
  needs("label_smoothing", problem.classifies, "classes, and a loss that is inferred or named");
  needs("aug_strength", problem.images, "a convolutional model and batches of images");
}

Space default_space(const Problem& problem) {
  // SGD is left out: its good rates lie elsewhere, and a short search cannot afford both. So are
  // onecycle and long warm-ups, which are still climbing at the first rung.
  Space space = {
      {"lr", loguniform(1e-4, 3e-2)},        {"weight_decay", loguniform(1e-4, 0.3)},
      {"optimizer", categorical({"adamw"})}, {"scheduler", categorical({"constant", "cosine"})},
      {"warmup_frac", uniform(0, 0.1)},      {"grad_clip", categorical({0.0, 1.0})}};
  if (problem.resizable && problem.batch_size > 0) {
    space["batch_size"] = categorical(batch_sizes(problem));
  }
  if (problem.classifies) {
    space["label_smoothing"] = uniform(0, 0.15);
  }
  if (problem.images) {  // Not a range, as any flip at all ruins digits and text.
    space["aug_strength"] = categorical({0.0, 0.25});
  }
  return space;
}

Params plain_params(const Problem& problem) {
  const Recipe plain;
  return within(default_space(problem),
                {{"lr", plain.lr / lr_scale(problem, plain.optimizer, problem.batch_size)},
                 {"weight_decay", plain.weight_decay},
                 {"optimizer", "adamw"},
                 {"scheduler", "constant"},
                 {"warmup_frac", 0.0},
                 {"grad_clip", 0.0},
                 {"batch_size", problem.batch_size},
                 {"label_smoothing", 0.0},
                 {"aug_strength", 0.0}});
}

Params standard_params(const Problem& problem, double found_lr) {
  auto params = plain_params(problem);
  params["lr"] = found_lr / lr_scale(problem, OptimizerKind::adamw, problem.batch_size);
  params["scheduler"] = "cosine";
  params["warmup_frac"] = standard_recipe().warmup_frac;
  return params;
}

Space widened(Space space, const Params& best) {
  constexpr double kEdge = 2;
  constexpr double kGrowth = 10;
  struct Limits {
    const char* name;
    double least;
    double most;
  };
  for (const auto& [name, least, most] :
       {Limits{.name = "lr", .least = 1e-9, .most = 10},
        Limits{.name = "weight_decay", .least = 1e-4, .most = 3}}) {
    if (!best.contains(name)) {
      continue;
    }
    const double value = number_in(name, best.at(name));
    auto& range = space.at(name);
    while (value * kEdge > range.high && range.high < most) {
      range.high = std::min(most, range.high * kGrowth);
    }
    while (value / kEdge < range.low && range.low > least) {
      range.low = std::max(least, range.low / kGrowth);
    }
  }
  return space;
}

Params quasi_random(const Space& space, std::int64_t number, std::uint64_t seed) {
  // Multiples of the roots of primes, modulo 1. The golden ratio is the evenest, and goes to lr.
  constexpr std::array kPrimes = {2, 3, 7, 11, 13, 19, 23, 29, 31, 43};
  Params params;
  for (const auto& [name, dimension] : space) {
    const auto axis = params.size();
    const double stride =
        name == "lr" ? (std::sqrt(5) - 1) / 2 : std::sqrt(kPrimes.at(axis % kPrimes.size()));
    const auto shift = epoch_seed(seed, static_cast<std::int64_t>(axis)) % 1021;
    const double place =
        (static_cast<double>(shift) / 1021) + (static_cast<double>(number) * stride);
    params[name] = value_at(dimension, place - std::floor(place));
  }
  return params;
}

}  // namespace autotrainer
