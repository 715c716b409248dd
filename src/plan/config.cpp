// Lists the keys of a training config, and reads and writes them as YAML or JSON. An error suggests
// the nearest valid key or value.

#include "autotrainer/plan/config.h"

#include <algorithm>
#include <concepts>

#include "base/errors.h"
#include "base/format.h"
#include "base/text.h"
#include "base/yaml.h"
#include "plan/config_json.h"

namespace autotrainer {
namespace {

using Names = std::vector<std::string>;

struct Range {
  double least = 0;
  double most = 1e9;
};

/// The names of an enumeration's values, from `first` on.
struct Choices {
  Names names;
  int first = 0;
};

struct Anything {};

/// Calls `visit(key, member, rule)` for each config key. This is the only list of the keys.
void visit_keys(auto& config, auto visit) {
  visit("training.epochs", config.epochs, Range{.least = 1});
  visit("training.batch_size", config.batch_size, Range{.least = 1});
  visit("training.gradient_accumulation_steps", config.gradient_accumulation_steps,
        Range{.least = 1, .most = 1e6});
  visit("training.max_grad_norm", config.max_grad_norm, Range{});
  visit("distributed.strategy", config.strategy,
        Choices{.names = {"ddp", "fsdp", "deepspeed"}, .first = static_cast<int>(Strategy::ddp)});
  visit("distributed.backend", config.backend, Choices{.names = {"nccl", "gloo"}});
  visit("distributed.find_unused_parameters", config.find_unused_parameters, Anything{});
  visit("precision.mode", config.precision, Choices{.names = {"fp32", "bf16", "fp16"}});
  visit("precision.loss_scale", config.loss_scale, Choices{.names = {"dynamic", "static"}});
  visit("precision.initial_scale", config.initial_scale, Range{.least = 1, .most = 0x1p32});
  visit("checkpointing.save_every_n_epochs", config.save_every_n_epochs, Range{.least = 1});
  visit("checkpointing.save_path", config.save_path, Anything{});
  visit("checkpointing.resume_from", config.resume_from, Anything{});
  visit("checkpointing.save_optimizer_state", config.save_optimizer_state, Anything{});
  visit("memory.gradient_checkpointing", config.gradient_checkpointing, Anything{});
  visit("memory.activation_offload", config.activation_offload, Anything{});
  visit("memory.pin_memory", config.pin_memory, Anything{});
  visit("memory.num_workers", config.num_workers, Range{.most = 1024});
}

std::string section_of(const std::string& key) { return key.substr(0, key.find('.')); }
std::string name_of_key(const std::string& key) { return key.substr(key.rfind('.') + 1); }

template <typename Number>
void read(const YamlValue& value, const std::string& key, Number& member, Range range)
  requires std::is_arithmetic_v<Number>
{
  const double number = value.number(key);
  if (number < range.least || number > range.most) {
    value.refuse(fmt::format("{} is {}, and must be from {:.0f} to {:.0f}. The nearest is {:.0f}",
                             key, first_line(value.text), range.least, range.most,
                             std::clamp(number, range.least, range.most)));
  }
  member =
      static_cast<Number>(std::integral<Number> ? static_cast<double>(value.whole(key)) : number);
}

template <typename Enum>
void read(const YamlValue& value, const std::string& key, Enum& member, const Choices& choices)
  requires std::is_enum_v<Enum>
{
  member = static_cast<Enum>(value.choice(key, choices.names) + choices.first);
}

void read(const YamlValue& value, const std::string& key, bool& member, Anything /*rule*/) {
  member = value.truth(key);
}

void read(const YamlValue& value, const std::string& key, std::string& member, Anything /*rule*/) {
  if (std::ranges::any_of(value.text, [](unsigned char letter) { return letter < ' '; })) {
    value.refuse(key + " holds a control character. Write a backslash in single quotes");
  }
  member = value.text;
}

template <typename T>
void read(const YamlValue& value, const std::string& key, std::optional<T>& member,
          const auto& rule) {
  read(value, key, member.emplace(), rule);
}

template <typename T>
Json written(const T& member, const auto& rule) {
  if constexpr (requires { member.has_value(); }) {
    return member ? written(*member, rule) : Json();
  } else if constexpr (std::is_enum_v<T>) {
    return rule.names.at(std::max(0, static_cast<int>(member) - rule.first));
  } else {
    return member;
  }
}

/// Returns the names of a section's keys, or of all keys if `section` is empty.
Names keys_in(const std::string& section) {
  const TrainConfig defaults;
  Names names;
  visit_keys(defaults, [&](const std::string& key, auto&&...) {
    if (section.empty() || section_of(key) == section) {
      names.push_back(name_of_key(key));
    }
  });
  return names;
}

[[noreturn]] void refuse_unknown(const std::string& key, const YamlValue& value) {
  const auto sections = write_config({});
  const auto name = nearest(name_of_key(key), keys_in(""));
  Names names;
  std::string home;
  for (const auto& section : sections.items()) {
    names.push_back(section.key());
    home = section.value().contains(name) ? section.key() : home;
  }
  if (sections.contains(key)) {
    value.refuse(
        fmt::format("{} is a section, and has no value of its own. Indent its keys below "
                    "it: {}",
                    key, join(keys_in(key), ", ")));
  }
  if (name == name_of_key(key)) {
    value.refuse(fmt::format("{} belongs in the section {}. Indent it there", name, home));
  }
  if (!sections.contains(section_of(key))) {
    value.refuse(fmt::format("'{}' is no section. The nearest is {}; all are: {}",
                             first_line(section_of(key)), nearest(section_of(key), names),
                             join(names, ", ")));
  }
  value.refuse(fmt::format("'{}' is no key. The nearest is {}.{}; the section has: {}",
                           first_line(key), home, name, join(keys_in(section_of(key)), ", ")));
}

/// Returns whether the value is null. YAML's nulls arrive empty, and users often type Python's
/// None.
bool is_unset(const YamlValue& value) {
  return value.text.empty() || lowercase(value.text) == "none";
}

void set_key(TrainConfig& config, const std::string& key, const YamlValue& value) {
  bool is_known = is_unset(value) && !key.empty() && !keys_in(key).empty();
  visit_keys(config, [&](const std::string& name, auto& member, const auto& rule) {
    is_known |= name == key;
    // "strategy: none" does not ask for the default, which is DDP.
    const bool is_choice = std::is_enum_v<std::remove_reference_t<decltype(member)>>;
    if (name == key && (is_choice ? !value.text.empty() : !is_unset(value))) {
      read(value, name_of_key(key), member, rule);
    }
  });
  if (!is_known) {
    refuse_unknown(key, value);
  }
}

}  // namespace

void set_key(TrainConfig& config, const std::string& key, const std::string& value,
             const std::string& where) {
  require(!trim(value).empty(), where + " is empty. Give a value, or leave it out.");
  set_key(config, key, {.text = trim(value), .where = where});
}

TrainConfig read_config(const std::filesystem::path& path) {
  TrainConfig config;
  for (const auto& [key, value] : read_yaml(path)) {
    set_key(config, key, value);
  }
  return config;
}

TrainConfig read_config(const Json& json, const std::string& where) {
  TrainConfig config;
  for (const auto& section : json.items()) {
    for (const auto& entry : section.value().items()) {
      const auto& value = entry.value();
      require(value.is_primitive(), where + " has a list or a section for a value. Restore it.");
      const auto text = value.is_string() ? value.get<std::string>() : value.dump();
      set_key(config, section.key() + "." + entry.key(),
              {.text = value.is_null() ? "" : text, .where = where});
    }
  }
  return config;
}

Json write_config(const TrainConfig& config) {
  Json json;
  visit_keys(config, [&](const std::string& key, const auto& member, const auto& rule) {
    json[section_of(key)][name_of_key(key)] = written(member, rule);
  });
  return json;
}

std::string to_json(const TrainConfig& config) { return dump(write_config(config)); }

}  // namespace autotrainer
