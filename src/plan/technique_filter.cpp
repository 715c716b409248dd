// Reads AUTOTRAINER_ONLY and AUTOTRAINER_WITHOUT, and checks them against the registry.

#include "autotrainer/plan/technique_filter.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "plan/technique.h"

namespace autotrainer {
namespace {

constexpr auto kEveryTechnique = "all";

TechniqueFilter::Keys listed_keys(std::string list) {
  std::ranges::replace(list, ' ', ',');
  TechniqueFilter::Keys keys;
  for (const auto& word : split(list, ',')) {
    keys.emplace(lowercase(trim(word)));
  }
  keys.erase("");
  return keys;
}

}  // namespace

TechniqueFilter TechniqueFilter::read(const Environment& environment) {
  const auto only = listed_keys(environment.text("AUTOTRAINER_ONLY"));
  return {.only = only.empty() ? std::nullopt : std::optional(only),
          .without = listed_keys(environment.text("AUTOTRAINER_WITHOUT"))};
}

void TechniqueFilter::validate() const {
  std::vector<std::string_view> known;
  for (const auto* technique : techniques()) {
    known.emplace_back(technique->key);
  }
  for (const auto& key : only.value_or(Keys())) {
    choose("technique in AUTOTRAINER_ONLY", key, known);
  }
  known.emplace_back(kEveryTechnique);
  for (const auto& key : without) {
    choose("technique in AUTOTRAINER_WITHOUT", key, known);
  }
}

std::string TechniqueFilter::obstacle_to(std::string_view key) const {
  if (without.contains(key) || without.contains(kEveryTechnique)) {
    return "AUTOTRAINER_WITHOUT rules it out";
  }
  return only && !only->contains(key) ? "AUTOTRAINER_ONLY leaves it out" : "";
}

Settings TechniqueFilter::restricted(Settings stored, const Settings& current) const {
  std::erase_if(stored.others, [](const auto& key) { return find_technique(key) == nullptr; });
  for (const auto* technique : techniques()) {
    if (!allows(technique->key)) {
      stored.copy(technique->key, current);
    }
  }
  return stored;
}

}  // namespace autotrainer
