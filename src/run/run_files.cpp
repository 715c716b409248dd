#include "run/run_files.h"

#include "base/errors.h"
#include "base/format.h"

namespace autotrainer {
namespace {

namespace fs = std::filesystem;

constexpr auto kFolderVariable = "AUTOTRAINER_CHECKPOINT_DIR";

/// Not any ending, as in "lr0.01".
bool names_a_file(const fs::path& path) {
  return path.extension() == ".ckpt" || path.extension() == ".pt" || path.extension() == ".pth";
}

fs::path beside(fs::path path, const char* ending) {
  return names_a_file(path) ? path.replace_extension(ending) : path.concat(ending);
}

fs::path checkpoint_in(const fs::path& path) {
  const bool is_folder = fs::is_directory(path) || (!names_a_file(path) && !fs::exists(path));
  return fs::weakly_canonical(fs::absolute(is_folder ? path / "run.ckpt" : path));
}

/// It may have come with the job's own files, and not be in the mounted folder.
fs::path checkpoint_to_resume(const std::string& given) {
  const auto home = Environment({{"HOME", Environment::current().text("HOME")}});
  const auto local = checkpoint_in(checkpoint_path(given, home));
  return fs::exists(local) ? local : checkpoint_in(checkpoint_path(given));
}

}  // namespace

fs::path checkpoint_path(const fs::path& given, const Environment& environment) {
  if (given.string().starts_with("~/") && environment.has("HOME")) {
    return fs::path(environment.text("HOME")) / given.string().substr(2);
  }
  return given.empty() ? given : environment.text(kFolderVariable) / given;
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

RunFiles::RunFiles(TrainConfig config, Identity identity, const Peers& peers, const Log& log)
    : config_(std::move(config)) {
  const auto own = config_.save_path ? checkpoint_in(checkpoint_path(*config_.save_path)) : "";
  const auto start = config_.resume_from ? checkpoint_to_resume(*config_.resume_from) : "";
  if (!own.empty()) {
    auto with_start = identity;
    if (start != own && !start.empty()) {
      with_start["resume_from"] = config_.resume_from.value_or("");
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
  if (saved_ && saved_->position.epoch >= config_.epochs) {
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

LoopOptions RunFiles::loop(std::int64_t batches, double lr) {
  const auto parts = config_.gradient_accumulation_steps;
  return {.recipe = {.lr = lr, .epochs = config_.epochs},
          .steps_per_epoch = (batches + parts - 1) / parts,
          .checkpoints = checkpoints(),
          .save_every_epochs = config_.save_every_n_epochs,
          .progress_bar = true};
}

}  // namespace autotrainer
