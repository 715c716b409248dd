// Writes, verifies and rotates a run's checkpoint files. The header's keys are a stored format.

#include "autotrainer/run/checkpoints.h"

#include <algorithm>

#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/sealed_file.h"
#include "base/text.h"
#include "recipe/params_json.h"
#include "run/value_sum.h"
#include "search/settings_json.h"

namespace autotrainer {
namespace {

namespace fs = std::filesystem;

void visit_position(auto& position, auto visit) {
  visit("epoch", position.epoch);
  visit("step", position.step);
  visit("steps_per_epoch", position.steps_per_epoch);
  visit("ranks", position.ranks);
  visit("loss_sum", position.loss_sum);
  visit("losses", position.losses);
  visit("scores", position.scores);
  visit("best_epoch", position.best_epoch);
  visit("finished", position.finished);
}

Json checksums_in(const fs::path& folder) {
  std::map<std::string, std::uint32_t> checksums;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder, absent)) {
    checksums[entry.path().filename().string()] = checksum_of(entry.path());
  }
  return checksums;
}

/// The lines of one part of an Identity. Sums are apart, since runs may differ in which they have.
struct DescriptionLines {
  std::vector<std::string> exact;
  std::vector<std::string> sums;

  explicit DescriptionLines(const std::string& description) {
    for (auto& line : split(trim(description), '\n')) {
      (is_sum_line(line) ? sums : exact).push_back(std::move(line));
    }
    exact.emplace_back("nothing more");
  }
};

/// Returns the first difference between two descriptions, or an empty string.
std::string first_difference(const DescriptionLines& before, const DescriptionLines& after) {
  // Release 0.1.0 wrote no sums, and saw values vary with a generator that it could not find.
  const auto agree = [&](const std::string& was, const std::string& is) {
    return was == is || (before.sums.empty() && was.starts_with("values that vary in") &&
                         is.starts_with("values "));
  };
  if (!std::ranges::equal(before.exact, after.exact, agree)) {
    const auto [was, is] = std::ranges::mismatch(before.exact, after.exact, agree);
    return fmt::format("it has '{}' where this run has '{}'", was == before.exact.end() ? "" : *was,
                       is == after.exact.end() ? "" : *is);
  }
  for (const auto& was : before.sums) {
    for (const auto& is : after.sums) {
      if (const auto what = edited_values(was, is); !what.empty()) {
        return "values have changed in " + what;
      }
    }
  }
  return {};
}

}  // namespace

std::vector<std::string> differences(const Identity& stored, const Identity& now) {
  std::vector<std::string> lines;
  for (const auto& [what, description] : stored) {
    const DescriptionLines after(now.contains(what) ? now.at(what) : description);
    if (const auto found = first_difference(DescriptionLines(description), after); !found.empty()) {
      lines.push_back(fmt::format("another {}: {}", what, found));
    }
  }
  return lines;
}

void require_same(const Identity& stored, const Identity& now, const std::string& file) {
  if (const auto lines = differences(stored, now); !lines.empty()) {
    throw std::invalid_argument(fmt::format(
        "{} is of {}. To start afresh, give another path or remove it.", file, lines.front()));
  }
}

Checkpoints::Checkpoints(const fs::path& path, Identity identity, Peers peers, Log log)
    : path_(resolved(path)),
      identity_(std::move(identity)),
      peers_(std::move(peers)),
      log_(std::move(log)) {
  const auto status = fs::status(path_);
  require(path.has_filename() && (!fs::exists(status) || fs::is_regular_file(status)),
          fmt::format("The checkpoint '{}' is no file. Give a file's path.", path.string()));
}

fs::path Checkpoints::beside(const char* ending) const { return path_.string() + ending; }

fs::path Checkpoints::shards_of(std::int64_t serial) const {
  return beside(".shards") / std::to_string(serial);
}

Saved Checkpoints::read(const fs::path& file) {
  const auto found = unseal(file);
  require(found.version <= kFormat,
          fmt::format("{} has format {}, and this release reads up to {}. Upgrade autotrainer.",
                      file.string(), found.version, kFormat));
  const auto header = Json::parse(found.header);
  require_same(header.at("identity").get<Identity>(), identity_, file.string());
  header.at("serial").get_to(serial_);
  Saved saved{.params = read_params(header.at("params")),
              .identity = header.at("identity").get<Identity>(),
              .file = file,
              .payload_bytes = found.payload_bytes};
  visit_position(saved.position, reading_from(header));
  if (header.contains("choices")) {
    saved.choices = read_settings(header.at("choices"));
  }
  if (!header.at("shards").empty()) {
    saved.shards = shards_of(serial_);
    if (checksums_in(saved.shards) != header.at("shards")) {
      throw DamagedFile("has damaged or missing shards in " + saved.shards.string());
    }
  }
  return saved;
}

std::optional<Saved> Checkpoints::load_here() {
  if (!fs::exists(path_)) {
    return std::nullopt;
  }
  std::string fault;
  try {
    auto saved = read(path_);
    is_whole_ = true;
    return saved;
  } catch (const DamagedFile& error) {
    fault = fmt::format("The checkpoint {} {}", path_.string(), error.what());
  }
  try {
    auto saved = read(beside(".previous"));
    log_.warn(fault + ", so the one before it is used");
    return saved;
  } catch (const DamagedFile& error) {
    throw std::runtime_error(
        fmt::format("{}, and the one before it {}. Restore it, or to start afresh give another "
                    "path or remove it.",
                    fault, error.what()));
  }
}

std::optional<Saved> Checkpoints::load() {
  std::optional<Saved> saved;
  const auto oldest = least_of(peers_, [&] {
    saved = load_here();
    return serial_;
  });
  least_of(peers_, [&] {
    require(serial_ == oldest, "The ranks see different files at " + path_.string() +
                                   ". Put the checkpoint on a file system that all nodes share.");
    return 0;
  });
  return saved;
}

/// Removes what a killed save left behind. Loading must not do this, since the run that it reads
/// from may be saving just then.
void Checkpoints::remove_unfinished_save() const {
  remove_leftovers(path_);
  remove_leftovers(beside(".previous"));
  fs::remove_all(shards_of(serial_ + 1));
}

/// Links the checkpoint as `.previous`. Renaming it would leave a moment without a checkpoint.
void Checkpoints::keep_previous() const {
  replace_file(beside(".previous"), [&](const fs::path& temporary) {
    std::error_code no_links;
    fs::create_hard_link(path_, temporary, no_links);
    if (no_links) {
      fs::copy_file(path_, temporary);
    }
  });
}

void Checkpoints::write(const Params& params, const Position& position,
                        const std::optional<Settings>& choices, const Write& payload) const {
  Json header = {{"serial", serial_ + 1},
                 {"identity", identity_},
                 {"params", write_params(params)},
                 {"shards", checksums_in(shards_of(serial_ + 1))}};
  visit_position(position, writing_to(header));
  if (choices) {
    header["choices"] = write_settings(*choices);
  }
  replace_file(path_, [&](const fs::path& temporary) {
    payload(temporary);
    seal(temporary, kFormat, dump(header));
    if (is_whole_ && fs::exists(path_)) {
      keep_previous();
    }
  });
}

void Checkpoints::remove_other_shards(std::int64_t previous) const {
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(beside(".shards"), absent)) {
    const auto serial = parse_integer(entry.path().filename().string());
    if (serial && *serial != previous && *serial != previous + 1) {
      fs::remove_all(entry.path());
    }
  }
}

void Checkpoints::save(const Params& params, const Position& position, const Collect& collect) {
  const auto on_rank_0 = [&](const std::function<void()>& work) {
    least_of(peers_, [&] {
      if (peers_.rank == 0) {
        work();
      }
      return 0;
    });
  };
  on_rank_0([&] { remove_unfinished_save(); });
  const auto choices = choices_ ? choices_() : std::nullopt;
  const auto payload = collect(shards_of(serial_ + 1));
  on_rank_0([&] {
    write(params, position, choices, payload);
    remove_other_shards(serial_);
  });
  ++serial_;
  is_whole_ = true;
}

}  // namespace autotrainer
