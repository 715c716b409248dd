// Drives a Learner through its epochs, and keeps the ranks in agreement on when to save or stop.

#include "autotrainer/run/epoch_loop.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "autotrainer/base/clock.h"
#include "autotrainer/system/preempt.h"
#include "base/errors.h"
#include "base/format.h"
#include "base/json.h"
#include "base/text.h"
#include "run/progress_bar.h"

namespace autotrainer {
namespace {

constexpr double kSyncSeconds = 0.25;
constexpr double kSaveSeconds = 900;  // Between checkpoints within a long epoch.

class EpochLoop {
 public:
  EpochLoop(Learner& learner, const LoopOptions& options, Position start, const Peers& peers,
            const Log& log)
      : learner_(learner),
        options_(options),
        peers_(peers),
        log_(log),
        at_(std::move(start)),
        bar_(options.progress_bar && peers.rank == 0) {}

  Position run() && {
    adapt_position();
    while (!is_over()) {
      try {
        train_epoch();
      } catch (const Preempted&) {
        throw;
      } catch (const std::exception& error) {
        // A scheduler's SIGTERM may also kill processes that the step needs.
        if (options_.should_stop && options_.should_stop()) {
          throw Preempted("stopped by a signal");
        }
        if (!is_signalled()) {
          throw;
        }
        log_.warn(fmt::format("stopped by a signal, at the last checkpoint ({})",
                              first_line(error.what())));
        preempt::requeue();
        throw Preempted("stopped by a signal");
      }
    }
    return std::move(at_);
  }

 private:
  bool is_trial() const { return static_cast<bool>(options_.at_rung); }
  bool is_signalled() const { return options_.checkpoints != nullptr && preempt::preempted(); }
  bool is_over() const { return at_.finished || at_.epoch >= options_.recipe.epochs; }
  std::int64_t all_steps() const { return options_.recipe.epochs * at_.steps_per_epoch; }
  std::int64_t steps_done() const { return (at_.epoch * at_.steps_per_epoch) + at_.step; }
  std::string where() const { return fmt::format("in epoch {}, step {}", at_.epoch + 1, at_.step); }

  void adapt_position() {
    const auto steps = options_.steps_per_epoch;
    if (at_.steps_per_epoch > 0 && !is_over()) {
      log_.info("resuming " + where());
      if (at_.ranks != peers_.size) {
        log_.warn(fmt::format(
            "the checkpoint is of {}, and this run has {}: the joint batch and the random numbers "
            "change, the rate is {:.3g}, and an epoch has {} steps instead of {}. The "
            "schedule goes on at the same share",
            count_of(at_.ranks, "rank"), peers_.size, options_.recipe.lr, steps,
            at_.steps_per_epoch));
      }
      const auto step = at_.step * steps / at_.steps_per_epoch;
      if (step != at_.step) {
        at_.loss_sum *= static_cast<double>(step) / static_cast<double>(at_.step);
        at_.step = step;
      }
    }
    at_.steps_per_epoch = steps;
    at_.ranks = peers_.size;
    first_step_ = steps_done();
  }

  void train_epoch() {
    learner_.begin_epoch(at_.epoch, at_.step);
    while (!at_.finished && learner_.step(options_.recipe.lr_factor(steps_done(), all_steps()))) {
      ++at_.step;
      if (++steps_since_sync_ >= sync_every_ || (peers_.size == 1 && is_signalled())) {
        sync_in_epoch();
      }
      if (is_trial() && rung_ + 1 < kRungs && steps_done() * (rung_ == 0 ? 9 : 3) >= all_steps()) {
        score_rung();
      }
    }
    require(at_.step > 0,
            "The training loader yields no batch. Give it more samples, or "
            "drop_last=False; a stream must be able to start again.");
    if (!at_.finished) {
      end_epoch();
    }
  }

  struct Agreement {
    bool stop = false;
    bool save = false;
  };

  /// Pools the ranks' losses, and agrees whether to stop or save. That waits for the device, so it
  /// is done only a few times a second.
  Agreement sync_ranks() {
    const auto losses = learner_.take_losses();
    const double now = steady_seconds();
    const double pace =
        static_cast<double>(steps_since_sync_) * kSyncSeconds / (now - synced_at_ + 1e-9);
    const Json own = {{"losses", losses},
                      {"stop", is_signalled() || (options_.should_stop && options_.should_stop())},
                      {"save", now - saved_at_ > kSaveSeconds},
                      {"every", static_cast<int>(std::clamp(pace, 1.0, 4.0 * sync_every_))}};
    Agreement agreed;
    std::vector<double> sums(losses.size());
    sync_every_ = 1 << 12;
    for (const auto& message : peers_.all_gather(own.dump())) {
      const auto theirs = Json::parse(message);
      agreed.stop |= theirs.at("stop").get<bool>();
      agreed.save |= theirs.at("save").get<bool>();
      sync_every_ = std::min(sync_every_, theirs.at("every").get<int>());
      std::ranges::transform(sums, theirs.at("losses"), sums.begin(),
                             [](double sum, const Json& loss) {
                               return sum + (loss.is_null() ? NAN : loss.get<double>());
                             });
    }
    for (const double sum : sums) {  // One by one, so that the total does not depend on the pace.
      at_.loss_sum += sum / peers_.size;
    }
    require_finite(std::isfinite(at_.loss_sum), "The training loss");
    steps_since_sync_ = 0;
    synced_at_ = now;
    return agreed;
  }

  void require_finite(bool is_finite, const char* what) const {
    if (!is_finite) {
      throw NotFinite(fmt::format("{} became NaN or infinite {}", what, where()));
    }
  }

  void require_finite_weights() {
    require_finite(least_of(peers_, [&] { return learner_.has_finite_weights() ? 1 : 0; }) == 1,
                   "A weight");
  }

  void sync_in_epoch() {
    const auto agreed = sync_ranks();
    const auto done = static_cast<double>(steps_done() - first_step_);
    bar_.show(fmt::format("epoch {}/{}", at_.epoch + 1, options_.recipe.epochs),
              static_cast<double>(steps_done()) / static_cast<double>(all_steps()),
              (synced_at_ - began_at_) / done * static_cast<double>(all_steps() - steps_done()));
    if (options_.checkpoints != nullptr && (agreed.stop || agreed.save)) {
      require_finite_weights();
      save();
    }
    stop_if(agreed.stop);
  }

  void save() {
    options_.checkpoints->save(options_.params, at_,
                               [&](const auto& shards) { return learner_.collect(shards); });
    saved_at_ = steady_seconds();
  }

  void stop_if(bool stop) const {
    if (stop && options_.checkpoints == nullptr) {
      throw Preempted("stopped by a signal");
    }
    if (stop) {
      bar_.clear();
      preempt::stop(where(), peers_, log_);
    }
  }

  std::optional<double> checked_score() {
    require_finite_weights();
    auto score = learner_.validate();
    if (score) {  // A metric of the user's may differ between the ranks, who must stop together.
      const auto first = Json::parse(peers_.all_gather(Json(*score).dump()).front());
      score = first.is_null() ? NAN : first.get<double>();
    }
    require_finite(std::isfinite(score.value_or(0)), "The validation score");
    return score;
  }

  void score_rung() {
    stop_if(sync_ranks().stop);
    at_.scores.push_back(checked_score().value_or(0));
    rung_ = is_over() ? kRungs : rung_ + 1;
    at_.finished = !options_.at_rung(rung_, at_.scores.back());
  }

  void end_epoch() {
    const bool stop = sync_ranks().stop;
    at_.losses.push_back(at_.loss_sum / static_cast<double>(at_.step));
    if (!is_trial()) {
      judge_epoch();
    }
    ++at_.epoch;
    at_.step = 0;
    at_.loss_sum = 0;
    if (options_.after_epoch) {
      options_.after_epoch(at_);
    }
    if (is_trial() && is_over()) {
      score_rung();
    }
    if (options_.checkpoints != nullptr &&
        (stop || is_over() || at_.epoch % options_.save_every_epochs == 0)) {
      save();
    }
    stop_if(stop);
  }

  /// Returns the number of epochs since the last gain of more than `min_delta`.
  int stale_epochs(Direction direction) const {
    double reference = worst(direction);
    int stale = 0;
    for (const double score : at_.scores) {
      const bool gains = is_better(score, reference, direction, options_.min_delta);
      reference = gains ? score : reference;
      stale = gains ? 0 : stale + 1;
    }
    return stale;
  }

  void judge_epoch() {
    const auto score = checked_score();
    const auto direction = score ? options_.direction : Direction::minimize;
    at_.scores.push_back(score.value_or(at_.losses.back()));
    // A tie goes to the later epoch, as a count of hits hides that the model is still improving.
    const bool is_best = at_.best_epoch < 0 || (!score && !options_.patience) ||
                         !is_better(at_.scores[at_.best_epoch], at_.scores.back(), direction);
    if (is_best) {
      at_.best_epoch = at_.epoch;
      learner_.keep_best();
    }
    bar_.clear();
    log_.info(
        fmt::format("epoch {}/{}: training loss {:.4g}{}", at_.epoch + 1, options_.recipe.epochs,
                    at_.losses.back(),
                    score ? fmt::format(", validation {} {:.4g}", options_.metric, *score) : ""));
    if (options_.patience && stale_epochs(direction) >= std::max(1, *options_.patience)) {
      at_.finished = true;
      log_.info(fmt::format("stopping early: no gain in {}; epoch {} was the best",
                            count_of(stale_epochs(direction), "epoch"), at_.best_epoch + 1));
    }
  }

  Learner& learner_;
  const LoopOptions& options_;
  const Peers& peers_;
  const Log& log_;
  Position at_;
  ProgressBar bar_;
  int rung_ = 0;
  int sync_every_ = 1;
  int steps_since_sync_ = 0;
  std::int64_t first_step_ = 0;
  double began_at_ = steady_seconds();
  double synced_at_ = began_at_;
  double saved_at_ = began_at_;
};

}  // namespace

std::string diverged(const std::string& message, double lr) {
  return fmt::format(
      "{}, though the data is finite. The rate of {:.2g} may be too high: try {:.2g} or clip the "
      "gradients, and check the loss for a log or a division of zero.",
      message, lr, lr / 10);
}

void validate(const LoopOptions& options) {
  require(options.recipe.epochs >= 1,
          fmt::format("epochs is {}. Give 1 or more.", options.recipe.epochs));
  require(options.patience.value_or(0) >= 0, "patience is negative. Give 0 or more, or none.");
  require(options.min_delta >= 0,
          fmt::format("min_delta is {}. Give 0 or more.", options.min_delta));
  require(options.save_every_epochs >= 1, "Checkpoints must be 1 or more epochs apart.");
}

Position run_epochs(Learner& learner, const LoopOptions& options, Position start,
                    const Peers& peers, const Log& log) {
  validate(options);
  return EpochLoop(learner, options, std::move(start), peers, log).run();
}

}  // namespace autotrainer
