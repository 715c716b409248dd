// Reads and writes pin files, and searches for a batch size or a rate that has no pin yet.

#include "autotrainer/recipe/pins.h"

#include <algorithm>
#include <memory>

#include "base/errors.h"
#include "base/files.h"
#include "base/format.h"
#include "base/text.h"
#include "base/yaml.h"
#include "system/usage.h"

namespace autotrainer {
namespace {

namespace fs = std::filesystem;

constexpr const char* kBatchKey = "found_max_device_batch";
constexpr const char* kRateKey = "learning_rate";

/// Reads a pin file, which may hold both pins and whatever else its owner has written there. For a
/// retune it returns nothing, but still throws for a file that could not be updated afterwards.
std::map<std::string, YamlValue> read_pin(const PinOptions& options, const char* key) {
  if (options.pin_path.empty() || !fs::exists(options.pin_path)) {
    return {};
  }
  auto entries = read_yaml(options.pin_path);
  if (options.retune) {
    return {};
  }
  const bool is_the_others = entries.contains(kBatchKey) || entries.contains(kRateKey);
  if (!entries.empty() && !is_the_others) {
    entries.begin()->second.refuse(fmt::format("there is no {}. Add it, or pass retune=True", key));
  }
  return entries;
}

void write_pin(const fs::path& path, const char* key, const std::string& value, const Log& log) {
  if (!fs::exists(path)) {
    write_file(
        path, fmt::format("# Commit this file. retune=True searches again.\n{}: {}\n", key, value));
  } else if (const auto copy = set_in_yaml(path, key, value)) {
    log.warn(fmt::format("{} was rewritten as plain UTF-8, and its comments are now only in {}",
                         path.string(), copy->string()));
  }
  log.info("pinned in " + path.string());
}

/// Runs `work` on rank 0 if there is a pin's path. An error is thrown on every rank.
void at_pin(const PinOptions& options, const Peers& peers,
            const std::function<void(const fs::path&)>& work) {
  least_of(peers, [&] {
    if (peers.rank == 0 && !options.pin_path.empty()) {
      work(options.pin_path);
    }
    return 0;
  });
}

/// Returns the pinned batch size, or 0 without a pin.
std::int64_t pinned_batch(const PinOptions& options, std::int64_t share) {
  const auto pin = read_pin(options, kBatchKey);
  if (!pin.contains(kBatchKey)) {
    return 0;
  }
  const auto most = pin.at(kBatchKey).whole(kBatchKey);
  if (most < 1) {
    pin.at(kBatchKey).refuse(fmt::format("{} is {}. Give 1 or more", kBatchKey, most));
  }
  return std::min(most, share);
}

}  // namespace

BatchPin split_batch(std::int64_t effective, int devices, std::int64_t most) {
  require(effective >= 1 && devices >= 1,
          fmt::format("effective_batch_size is {} and num_devices {}. Give 1 or more.", effective,
                      devices));
  require(
      effective % devices == 0,
      fmt::format("{} do not divide effective_batch_size={}. Give a multiple of {}, such as {}.",
                  count_of(devices, "device"), effective, devices,
                  ((effective / devices) + 1) * devices));
  const auto share = effective / devices;
  auto batch = std::clamp<std::int64_t>(most, 1, share);
  while (share % batch != 0) {
    --batch;
  }
  return {.device_batch = batch,
          .accumulate_grad_batches = share / batch,
          .effective_batch_size = effective,
          .num_devices = devices};
}

BatchPin pin_batch_size(const FitsInMemory& fits, std::int64_t effective, int devices,
                        const PinOptions& options, const Peers& peers, const Log& log) {
  const auto share = split_batch(effective, devices, effective).device_batch;
  auto most = least_of(peers, [&] { return pinned_batch(options, share); });
  if (most > 0) {
    least_of(peers, [&] {
      const auto batch = split_batch(effective, devices, most).device_batch;
      if (!fits(batch)) {
        throw std::runtime_error(fmt::format(
            "The batch of {} that is pinned in {} no longer fits in memory. Pass retune=True.",
            batch, options.pin_path.string()));
      }
      return 0;
    });
  } else {
    at_pin(options, peers, [](auto& path) { require_writable(path); });
    // Up to the whole batch, so that the pin serves fewer devices too.
    most = least_of(peers, [&] {
      return largest_batch(fits, std::min<std::int64_t>(2, effective), effective);
    });
    at_pin(options, peers,
           [&](auto& path) { write_pin(path, kBatchKey, std::to_string(most), log); });
  }
  const auto pin = split_batch(effective, devices, most);
  if (2 * pin.device_batch < std::min(most, share)) {
    log.warn(fmt::format(
        "{} samples would fit, but {} has no divisor between {} and that. An effective_batch_size "
        "with more divisors would be faster",
        most, share, pin.device_batch));
  }
  log.info(fmt::format("batch {} x {} x {} = {}", pin.device_batch,
                       count_of(pin.accumulate_grad_batches, "accumulated step"),
                       count_of(devices, "device"), effective));
  return pin;
}

LRPin pin_learning_rate(const std::function<FoundRate()>& find, const PinOptions& options,
                        const Peers& peers, const Log& log) {
  FoundRate found{.lr = 0, .reason = "pinned in " + options.pin_path.string()};
  const bool is_pinned =
      least_of(peers, [&] {
        const auto pin = read_pin(options, kRateKey);
        found.lr = pin.contains(kRateKey) ? pin.at(kRateKey).number(kRateKey) : 0;
        if (pin.contains(kRateKey) && found.lr <= 0) {
          pin.at(kRateKey).refuse("learning_rate is not positive. Give a rate above 0");
        }
        return found.lr > 0 ? 1 : 0;
      }) == 1;
  if (!is_pinned) {
    at_pin(options, peers, [](auto& path) { require_writable(path); });
    least_of(peers, [&] {
      found = find();
      return 0;
    });
    // With a point, without which YAML 1.1 reads it as text; and rounded, so that the pin is exact.
    const auto text = peers.all_gather(fmt::format("{:.3e}", found.lr)).front();
    found.lr = YamlValue{.text = text}.number(kRateKey);
    at_pin(options, peers, [&](auto& path) { write_pin(path, kRateKey, text, log); });
  }
  log.info(fmt::format("learning rate {:.3g} ({})", found.lr, found.reason));
  return {.learning_rate = found.lr};
}

FitsInMemory within_host_memory(FitsInMemory fits, std::int64_t limit_bytes) {
  auto peaks = std::make_shared<std::map<std::int64_t, std::int64_t>>();
  const auto measured = [=, fits = std::move(fits)](std::int64_t size) {
    const MemoryWatch watch;
    const bool fitted = fits(size);
    return fitted && ((*peaks)[size] = watch.peak_bytes()) <= limit_bytes;
  };
  const auto foreseen = [=](std::int64_t size) {
    const auto [least, its_peak] = *peaks->begin();
    const auto [most, peak] = *std::prev(peaks->upper_bound(size));
    return most == least ? peak : peak + ((peak - its_peak) / (most - least) * (size - most));
  };
  return [=](std::int64_t size) {
    // By doubling, also for a pinned size, since each peak is foreseen from those below it.
    for (auto next = peaks->empty() ? 2 : peaks->rbegin()->first * 2;; next *= 2) {
      next = std::min(next, size);
      const bool has_lower = !peaks->empty() && peaks->begin()->first <= next;
      if ((has_lower && foreseen(next) > limit_bytes) || !measured(next)) {
        return false;
      }
      if (next == size) {
        return true;
      }
    }
  };
}

}  // namespace autotrainer
