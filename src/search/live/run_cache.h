#pragma once

// What earlier runs of the same command have found: their winners, their undecided timings and
// their length.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/base/log.h"
#include "search/tuner/site.h"

#pragma GCC visibility push(default)
namespace autotrainer {

class RunCache {
 public:
  /// Reads the entry of a workload, if there is one. A damaged entry is named in a warning.
  RunCache(const std::filesystem::path& folder, const std::string& workload, Log log);

  bool has_entry() const { return has_entry_; }
  /// Returns the number of steps of the last run that came to its end.
  std::optional<std::int64_t> steps() const { return steps_; }

  /// Starts a site's trials from the earlier evidence. A winner is still checked and confirmed.
  void recall(Site& site, const std::string& key) const;
  void remember(const Site& site, const std::string& key);
  /// Writes the entry. A failure is only a warning.
  void save(std::optional<std::int64_t> steps);

 private:
  struct Evidence {
    bool has_won = false;
    std::vector<double> log_ratios = {};
  };

  void parse(const std::string& text);

  std::filesystem::path path_;
  Log log_;
  std::map<std::string, Evidence> evidence_;  ///< By a site's key and a candidate's label.
  std::optional<std::int64_t> steps_;
  bool has_entry_ = false;
};

}  // namespace autotrainer
#pragma GCC visibility pop
