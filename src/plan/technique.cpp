// Keeps the registered speed techniques, and lists them for `autotrainer info --techniques`.

#include "plan/technique.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <set>

#include "base/errors.h"
#include "base/format.h"
#include "base/json.h"
#include "base/text.h"

namespace autotrainer {
namespace {

constexpr std::array<std::string_view, 4> kServes = {"loader", "optimizer", "operators", "step"};
constexpr std::array<std::string_view, 3> kExactness = {"bit for bit", "rounding",
                                                        "lower precision"};

struct Registered {
  Technique technique;
  UseCount uses = 0;
  UseCount earlier_uses = 0;  ///< Those before the latest model was prepared.
  std::set<std::string, std::less<>> reasons_given;
};

std::mutex registry_mutex;

/// The registry is never destroyed, as kernels may count a use while the program exits.
std::map<std::string, Registered, std::less<>>& registry() {
  static auto* entries = new std::map<std::string, Registered, std::less<>>;
  return *entries;
}

Registered* find_registered(std::string_view key) {
  const std::scoped_lock lock(registry_mutex);
  const auto found = registry().find(key);
  return found == registry().end() ? nullptr : &found->second;
}

Registered& require_registered(std::string_view key) {
  auto* entry = find_registered(key);
  if (entry == nullptr) {
    throw std::invalid_argument(fmt::format("There is no technique {}. Register it first.", key));
  }
  return *entry;
}

std::string serves_text(const Technique& technique) {
  return std::string(kServes.at(static_cast<std::size_t>(technique.serves)));
}

std::string exactness_text(const Technique& technique) {
  return std::string(kExactness.at(static_cast<std::size_t>(technique.exactness)));
}

}  // namespace

Serves parse_serves(std::string_view name) {
  return static_cast<Serves>(choose("part of a step", name, kServes));
}

Exactness parse_exactness(std::string_view name) {
  return static_cast<Exactness>(choose("exactness", name, kExactness));
}

UseCount& register_technique(Technique technique) {
  const std::scoped_lock lock(registry_mutex);
  const auto [entry, is_new] = registry().try_emplace(technique.key);
  require(is_new,
          fmt::format("There is a technique {} already. Give it a key of its own.", technique.key));
  entry->second.technique = std::move(technique);
  return entry->second.uses;
}

std::vector<const Technique*> techniques() {
  const std::scoped_lock lock(registry_mutex);
  std::vector<const Technique*> all;
  for (const auto& [key, entry] : registry()) {
    all.push_back(&entry.technique);
  }
  std::ranges::sort(all, {}, [](const auto* each) { return std::tie(each->order, each->key); });
  return all;
}

const Technique* find_technique(std::string_view key) {
  const auto* entry = find_registered(key);
  return entry == nullptr ? nullptr : &entry->technique;
}

UseCount& uses_of(std::string_view key) { return require_registered(key).uses; }

std::string note_fallback(std::string_view key, std::string_view reason) {
  auto& given = require_registered(key).reasons_given;
  const std::scoped_lock lock(registry_mutex);
  if (given.contains(reason)) {
    return {};
  }
  given.emplace(reason);
  return fmt::format("{} gives way to stock PyTorch: {}", key, reason);
}

void forget_fallbacks() {
  const std::scoped_lock lock(registry_mutex);
  for (auto& [key, entry] : registry()) {
    entry.reasons_given.clear();
    entry.earlier_uses = entry.uses.load();
  }
}

bool was_used_lately(std::string_view key) {
  const auto& entry = require_registered(key);
  return entry.uses > entry.earlier_uses;
}

Candidate switch_on(const std::string& key, const std::string& obstacle) {
  return {.label = label_of(key),
          .change = [key](Settings& settings) { settings.set(key); },
          .obstacle = obstacle};
}

std::string first_of(std::initializer_list<std::string> obstacles) {
  const auto* found = std::ranges::find_if(obstacles, [](auto& text) { return !text.empty(); });
  return found == obstacles.end() ? "" : *found;
}

std::string techniques_text() {
  std::vector<std::string> lines;
  for (const auto* each : techniques()) {
    lines.push_back(fmt::format("{} ({}; {})\n  {}", each->key, serves_text(*each),
                                exactness_text(*each), each->summary));
    if (!each->guard.empty()) {
      lines.push_back("  Guard: " + each->guard);
    }
    if (!each->excludes.empty()) {
      lines.push_back("  Excludes: " + join(each->excludes, ", "));
    }
  }
  return join(lines, "\n");
}

std::string techniques_json() {
  auto rows = Json::array();
  for (const auto* each : techniques()) {
    rows.push_back({{"key", each->key},
                    {"serves", serves_text(*each)},
                    {"exactness", exactness_text(*each)},
                    {"summary", each->summary},
                    {"guard", each->guard},
                    {"excludes", each->excludes}});
  }
  return dump(rows);
}

}  // namespace autotrainer
