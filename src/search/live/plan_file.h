#pragma once

// A plan: the choices of a tuned run, in a file that users keep, so that later runs repeat them.

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "autotrainer/base/log.h"
#include "search/tuner/site.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct PlanFile {
  static constexpr int kFormat = 1;

  struct Entry {
    std::string name = {};                  ///< It is for the reader, and identifies nothing.
    std::vector<std::string> choices = {};  ///< The labels of the candidates that are on.
    CallChoices call_choices = {};
  };

  std::string hardware = {};
  std::map<std::string, Entry> sites = {};  ///< By the key of each site.

  /// Returns the text of a plan file. Throws std::invalid_argument unless it is a whole plan.
  static std::string read(const std::filesystem::path& path);
  /// Parses such a text.
  static PlanFile parse(const std::string& text);
  std::string to_json() const;

  void add(const std::string& key, const Site& site);
  /// Decides all of a site's trials as the plan has them, and names each choice.
  void apply_to(Site& site, const std::string& key, const Log& log) const;
};

/// Switches on the first candidate of each technique that is not ruled out, as AUTOTRAINER_ONLY
/// asks.
void choose_unmeasured(Site& site, const TechniqueFilter& filter, const Log& log);

}  // namespace autotrainer
#pragma GCC visibility pop
