// Asks each registered process-wide technique for its state, or has it match given settings.

#include "speed/process_settings.h"

namespace autotrainer {

Settings current_backend() {
  Settings settings;
  for (const auto* technique : techniques()) {
    if (technique->read_process) {
      technique->read_process(settings);
    }
  }
  return settings;
}

void apply_backend(const Settings& settings) {
  for (const auto* technique : techniques()) {
    if (technique->write_process) {
      technique->write_process(settings);
    }
  }
}

std::vector<std::string> switch_backend(const Settings& from, const Settings& to) {
  const auto differ_in = [](const std::string& key, const Settings& one, const Settings& other) {
    auto changed = one;
    changed.copy(key, other);
    return changed != one;
  };
  const auto current = current_backend();
  std::vector<std::string> taken_over;
  for (const auto* technique : techniques()) {
    if (technique->write_process && differ_in(technique->key, from, to)) {
      if (differ_in(technique->key, from, current)) {
        taken_over.push_back(technique->key);
      } else {
        technique->write_process(to);
      }
    }
  }
  return taken_over;
}

UseCount& register_switch(Technique technique, bool (*is_on)(), void (*set)(bool)) {
  const auto key = technique.key;
  technique.read_process = [key, is_on](Settings& settings) { settings.set(key, is_on()); };
  technique.write_process = [key, is_on, set](const Settings& settings) {
    if (const bool wanted = settings.has(key); wanted != is_on()) {
      set(wanted);
    }
  };
  return register_technique(std::move(technique));
}

}  // namespace autotrainer
