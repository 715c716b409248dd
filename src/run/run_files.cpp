// Derives and checks the paths of a run's files, and finds the checkpoint that a config resumes.

#include "run/run_files.h"

#include <algorithm>

#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"

namespace autotrainer {
namespace {

namespace fs = std::filesystem;

constexpr auto kFolderVariable = "AUTOTRAINER_CHECKPOINT_DIR";
constexpr auto kShardsName = "checkpoint's folder of shards";

/// Returns whether the path has a checkpoint's ending. Other endings may be a folder's: "lr0.01".
bool names_a_file(const fs::path& path) {
  return path.extension() == ".ckpt" || path.extension() == ".pt" || path.extension() == ".pth";
}

fs::path beside(fs::path path, const char* ending) {
  return names_a_file(path) ? path.replace_extension(ending) : path.concat(ending);
}

fs::path checkpoint_in(const fs::path& path) {
  const auto status = fs::status(path);  // It is read once, as rank 0 may be making the folder.
  const bool is_folder = fs::is_directory(status) || (!names_a_file(path) && !fs::exists(status));
  return resolved(is_folder ? path / "run.ckpt" : path);
}

/// Returns the checkpoint that resume_from names. One that came with the job's own files is taken
/// before one under AUTOTRAINER_CHECKPOINT_DIR.
fs::path checkpoint_to_resume(const std::string& given) {
  const auto home = Environment({{"HOME", Environment::current().text("HOME")}});
  const auto local = checkpoint_in(checkpoint_path(given, home));
  return fs::exists(local) ? local : checkpoint_in(checkpoint_path(given));
}

/// Returns whether `inner` is `outer` or lies within it. A device may take any number of writes.
bool is_within(const fs::path& inner, const fs::path& outer) {
  std::error_code absent;
  if (inner.empty() || outer.empty() || fs::is_other(outer, absent)) {
    return false;
  }
  const auto whole = resolved(inner);
  const auto start = resolved(outer);
  return std::ranges::mismatch(start, whole).in1 == start.end();
}

void require_apart(const NamedPath& output, const NamedPath& other) {
  require(!is_within(output.path, other.path) && !is_within(other.path, output.path),
          fmt::format("The {} ({}) would collide with the {} ({}). Give each a file of its own.",
                      output.name, output.path.string(), other.name, other.path.string()));
}

}  // namespace

void check_outputs(const std::vector<NamedPath>& outputs, const std::vector<NamedPath>& inputs,
                   int rank) {
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    if (rank == 0 && !output->path.empty() && output->name != kShardsName) {
      require_writable(output->path);
    }
    std::for_each(outputs.begin(), output, [&](auto& other) { require_apart(*output, other); });
    std::ranges::for_each(inputs, [&](auto& input) { require_apart(*output, input); });
  }
}

std::vector<NamedPath> files_of_checkpoint(const fs::path& checkpoint) {
  if (checkpoint.empty()) {
    return {};
  }
  const auto target = resolved(checkpoint).string();
  return {{.name = "checkpoint", .path = checkpoint},
          {.name = "previous checkpoint", .path = target + ".previous"},
          {.name = kShardsName, .path = target + ".shards"}};
}

fs::path checkpoint_path(const fs::path& given, const Environment& environment) {
  if (given.string().starts_with("~/") && environment.has("HOME")) {
    return fs::path(environment.text("HOME")) / given.string().substr(2);
  }
  return given.empty() ? given : environment.text(kFolderVariable) / given;
}

bool is_checkpoint_folder_shared(const Environment& environment) {
  const auto unshared = environment.text("AUTOTRAINER_CHECKPOINT_UNSHARED");
  return unshared.empty() || unshared == "0";
}

fs::path journal_path(const fs::path& checkpoint) {
  return checkpoint.empty() ? "" : checkpoint.string() + ".study";
}

fs::path card_path(const fs::path& given, const fs::path& weights, const fs::path& checkpoint) {
  const auto& neighbour = weights.empty() ? checkpoint : weights;
  return !given.empty() || neighbour.empty() ? given : beside(neighbour, ".card.json");
}

TrainConfig with_default_save_path(TrainConfig config, const Environment& environment) {
  if (!config.save_path && !environment.text(kFolderVariable).empty()) {
    config.save_path = "run.ckpt";
  }
  return config;
}

TrainConfig without_files(TrainConfig config) {
  config.save_path = config.resume_from = std::nullopt;
  config.save_every_n_epochs = 1;
  config.save_optimizer_state = true;
  return config;
}

RunFiles::RunFiles(const TrainConfig& config, Identity identity, const Peers& peers,
                   const Log& log) {
  const auto own = config.save_path ? checkpoint_in(checkpoint_path(*config.save_path)) : "";
  const auto start = config.resume_from ? checkpoint_to_resume(*config.resume_from) : "";
  start_ = start == own ? "" : start;
  lock_.emplace(own, peers, log);
  if (!own.empty()) {
    auto with_start = identity;
    if (start != own && !start.empty()) {
      with_start["resume_from"] = config.resume_from.value_or("");
    }
    saved_ = checkpoints_.emplace(own, with_start, peers, log).load();
    require(
        !saved_ || start.empty() || start == own || saved_->identity.contains("resume_from"),
        fmt::format("There is a checkpoint at {} already, which did not begin from resume_from. "
                    "Give another save_path, or leave out resume_from to go on with it.",
                    own.string()));
  }
  if (!saved_ && !start.empty() && start != own) {
    saved_ = Checkpoints(start, std::move(identity), peers, log).load();
    require(saved_.has_value(),
            fmt::format("There is no checkpoint at {}. Correct resume_from, or leave it out.",
                        start.string()));
  }
  if (!saved_ && !start.empty()) {
    log.info(fmt::format("there is no checkpoint at {} yet, so the run begins", start.string()));
  }
  if (saved_ && saved_->position.epoch >= config.epochs) {
    log.info(fmt::format("{} has {} epochs done already. Raise epochs to go on",
                         saved_->file.string(), saved_->position.epoch));
  }
  if (own.empty()) {
    log.info("nothing will be saved, as the config has no save_path");
  }
}

fs::path RunFiles::weights() const {
  return checkpoints_ ? beside(checkpoint(), ".weights.pt") : "";
}

}  // namespace autotrainer
