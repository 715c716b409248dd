// Checks that a model can be distributed over ranks, and that the ranks' loaders agree.

#include "plan/spreading.h"

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "base/format.h"
#include "base/text.h"

namespace autotrainer {
namespace {

/// What the ranks' draws have in common.
struct DrawOverlap {
  std::int64_t distinct = 0;  ///< The sum, over the ranks, of the distinct samples that each drew.
  std::int64_t shared = 0;    ///< How many of those an earlier rank drew too.
  bool has_repeats = false;   ///< Whether a rank drew a sample twice.
  bool adds_up = false;  ///< Whether the ranks' epochs together are about one pass over the data.
  /// Whether only the start of a whole pass was seen, which unrelated shuffles hardly share either.
  bool may_be_chance = false;
};

/// Each text is the length of a rank's epoch, and then its first samples.
DrawOverlap overlap_of(const std::vector<std::string>& texts, std::int64_t population) {
  const auto ranks = std::ssize(texts);
  DrawOverlap overlap;
  std::set<std::string> seen;
  std::int64_t sum = 0;
  for (const auto& text : texts) {
    auto samples = split(trim(text), ' ');
    const std::int64_t total = std::stoll(samples.front());
    samples.erase(samples.begin());
    sum += total;
    overlap.may_be_chance |= population > 0 && total >= population && total > std::ssize(samples);
    if (total == 0 && population > 0) {  // An endless sampler's shares are apart for only one pass.
      samples.resize(std::min(std::ssize(samples), (population + ranks - 1) / ranks));
    }
    const std::set<std::string> own(samples.begin(), samples.end());
    overlap.has_repeats |= own.size() < samples.size();
    overlap.distinct += std::ssize(own);
    seen.insert(own.begin(), own.end());
  }
  overlap.shared = overlap.distinct - std::ssize(seen);
  overlap.adds_up = population > 0 && sum > 0 && sum < population + (population / 4) + ranks &&
                    sum < population * ranks &&
                    overlap.shared * ranks < overlap.distinct * (ranks - 1);
  return overlap;
}

}  // namespace

std::string describe_unsharded(const std::string& name) {
  return fmt::format(
      "{} was added or replaced after the model was sharded, so its gradient would not be "
      "averaged. Finish the model before prepare, or leave out fsdp.",
      name);
}

std::optional<std::string> explain_shared_gpu(const std::string& error) {
  if (error.find("Duplicate GPU detected") == std::string::npos) {
    return std::nullopt;
  }
  return "Two ranks have chosen the same GPU, which NCCL refuses. Start one rank for each GPU, and "
         "do not set CUDA_VISIBLE_DEVICES in the script. If the script picks its GPU by "
         "LOCAL_RANK, start it with autotrainer run, without --own-gpu-first.";
}

std::string spread_obstacle_of(bool is_spread, bool is_trainable) {
  if (is_spread) {
    return "it is spread over the ranks already";
  }
  return is_trainable ? "" : "it has no trainable parameter";
}

std::optional<Finding> check_outside_parameters(std::int64_t count) {
  if (count == 0) {
    return std::nullopt;
  }
  return Finding{.code = "outside",
                 .severity = Severity::warning,
                 .message = fmt::format("the optimizer has {} outside this model, which the ranks "
                                        "do not average",
                                        count_of(count, "parameter")),
                 .remedy = "Make them part of the model, or prepare the module that holds them."};
}

void require_same_length(const Peers& peers, std::int64_t length) {
  const auto lengths = peers.all_gather(std::to_string(length));
  for (std::size_t rank = 0; rank < lengths.size(); ++rank) {
    require(lengths[rank] == lengths.front(),
            fmt::format("The ranks' loaders differ in length: {} on rank 0, {} on rank {}. Give "
                        "every rank the whole data, which prepare then splits; or, if you split it "
                        "yourself, leave the loader out of prepare.",
                        lengths.front(), lengths[rank], rank));
  }
}

Draws compare_draws(const Peers& peers, const Drawn& own) {
  const auto text = fmt::format("{} {}", own.total, join(own.samples, " "));
  const auto digests = peers.all_gather(digest(text));
  if (std::ranges::count(digests, digests.front()) == peers.size) {
    return Draws::same;
  }
  const auto populations = peers.all_gather(std::to_string(own.population));
  const auto overlap = overlap_of(peers.all_gather(text), std::stoll(populations.front()));
  // Shares of equal length are padded with a few samples of other shares.
  const bool is_apart = overlap.shared < peers.size || overlap.shared * 10 <= overlap.distinct;
  if (is_apart && !overlap.may_be_chance && overlap.shared * 2 < overlap.distinct) {
    return overlap.shared < peers.size || overlap.adds_up ? Draws::shares : Draws::crossing;
  }
  if (overlap.adds_up) {
    return overlap.has_repeats ? Draws::shares : Draws::crossing;
  }
  return Draws::unrelated;
}

Finding describe_draws(Draws draws, const std::string& part, bool is_known) {
  const auto kept = fmt::format("the loader's {} splits the data itself, and is kept", part);
  if (draws == Draws::shares && is_known) {
    return {.code = "selection", .message = kept};
  }
  Finding finding{.code = "selection", .severity = Severity::warning};
  if (draws == Draws::unrelated) {
    finding.message = fmt::format(
        "the loader's {} draws differently on each rank, though from the same data, so an epoch "
        "repeats some samples and misses others, and one rank may train on another's validation "
        "data",
        part);
    finding.remedy = "Seed the split alike on every rank, and the order too.";
  } else if (draws == Draws::crossing) {
    finding.message = kept + ", but the ranks' shares overlap";
    finding.remedy = "Seed the split alike on every rank.";
  } else {
    finding.message = fmt::format(
        "the loader's {} yields other samples on each rank, so it is taken to split the data "
        "itself, and is kept",
        part);
    finding.remedy = "Seed the split alike on every rank if they are meant to hold the same data.";
  }
  return finding;
}

std::int64_t longest_share(const Peers& peers, std::int64_t steps, const Log& log) {
  std::vector<std::int64_t> all;
  for (const auto& text : peers.all_gather(std::to_string(steps))) {
    all.push_back(std::stoll(text));
  }
  const auto [least, most] = std::ranges::minmax(all);
  require(least > 0 || most == 0,
          "One rank's share of the data has no batch. Use fewer ranks, or drop_last=False.");
  if (least < most) {
    log.warn(fmt::format(
        "the ranks' shares have {} to {} batches. Every rank must step, so one that runs out "
        "repeats its first batches",
        least, most));
  }
  return most;
}

}  // namespace autotrainer
