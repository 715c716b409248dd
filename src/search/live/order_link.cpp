// Posts and reads the tuner's instructions, and the results of checks, in the ranks' store.

#include "search/live/order_link.h"

#include <chrono>
#include <thread>

#include "base/format.h"
#include "search/settings_json.h"

namespace autotrainer {
namespace {

constexpr const char* kHalt = "halt";

std::string write_instructions(const Instructions& instructions) {
  auto sites = Json::object();
  for (const auto& [key, orders] : instructions.orders) {
    sites[key] = {{"settings", write_settings(orders.settings)},
                  {"check", orders.check ? write_settings(*orders.check) : Json()},
                  {"check_number", orders.check_number},
                  {"timed_kernels", orders.timed_kernels},
                  {"is_on_trial", orders.is_on_trial}};
  }
  return Json{{"serial", instructions.serial},
              {"orders", sites},
              {"is_watching", instructions.is_watching},
              {"rest", instructions.rest}}
      .dump();
}

Instructions read_instructions(const std::string& text) {
  const auto json = Json::parse(text);
  Instructions instructions{
      .serial = json.at("serial"), .is_watching = json.at("is_watching"), .rest = json.at("rest")};
  for (const auto& [key, site] : json.at("orders").items()) {
    const auto& check = site.at("check");
    instructions.orders[key] = {
        .settings = read_settings(site.at("settings")),
        .check = check.is_null() ? std::nullopt : std::optional(read_settings(check)),
        .check_number = site.at("check_number"),
        .timed_kernels = site.at("timed_kernels").get<std::set<std::string>>(),
        .is_on_trial = site.at("is_on_trial")};
  }
  return instructions;
}

}  // namespace

OrderLink::OrderLink(RankStore store, std::string name)
    : store_(std::move(store)), name_(std::move(name)) {}

std::string OrderLink::agree_on(const std::string& topic, const std::string& text) const {
  return store_.propose(fmt::format("{}/{}", name_, topic), "=" + text).substr(1);
}

std::string OrderLink::await(const std::string& key) const {
  const double deadline = steady_seconds() + store_.patience_seconds;
  for (;;) {
    if (auto text = store_.read(key)) {
      return *text;
    }
    if (steady_seconds() >= deadline) {
      return store_.propose(key, kHalt);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::optional<Instructions> OrderLink::exchange(const std::string& optimizer,
                                                const Instructions& next) {
  auto& channel = channels_[optimizer];
  const auto key = [&](auto number) { return fmt::format("{}/{}/{}", name_, optimizer, number); };
  const auto number = channel.exchanges++;
  std::optional<Instructions> due;
  if (number > 0 && !channel.is_halted) {
    const auto text = rank() == 0 ? channel.posted : await(key(number - 1));
    channel.is_halted = text == kHalt;
    due = channel.is_halted ? std::nullopt : std::optional(read_instructions(text));
  }
  if (rank() == 0 && !channel.is_halted) {
    channel.posted = store_.propose(key(number), write_instructions(next));
  }
  return due;
}

bool OrderLink::is_halted(const std::string& optimizer) const {
  return channels_.contains(optimizer) && channels_.at(optimizer).is_halted;
}

void OrderLink::post_check(int number, const std::optional<TrialError>& error) const {
  const auto result = error ? Json{{"status", error->status()}, {"why", error->what()}} : Json();
  store_.propose(fmt::format("{}/check/{}/{}", name_, number, rank()), dump(result));
}

JointCheck OrderLink::read_check(int number) const {
  for (int other = 0; other < store_.size; ++other) {
    const auto text = store_.read(fmt::format("{}/check/{}/{}", name_, number, other));
    if (!text) {
      return {};
    }
    if (const auto result = Json::parse(*text); !result.is_null()) {
      const auto why = fmt::format("rank {}: {}", other, result.at("why").get<std::string>());
      return {.is_complete = true, .error = TrialError(result.at("status").get<Status>(), why)};
    }
  }
  return {.is_complete = true};
}

}  // namespace autotrainer
