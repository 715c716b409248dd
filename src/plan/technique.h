#pragma once

// The registry of speed techniques. Each technique describes itself in one file, in
// src/speed/techniques or in Python, and the search, the reports and `info` read it from here.

#include <atomic>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/plan/candidates.h"
#include "autotrainer/plan/resources.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// The part of a training step that a technique speeds up.
enum class Serves : std::uint8_t { loader, optimizer, operators, step };

/// How a technique's results may differ from stock PyTorch's.
enum class Exactness : std::uint8_t { bit_for_bit, rounding, lower_precision };

Serves parse_serves(std::string_view name);
Exactness parse_exactness(std::string_view name);

/// The machine, the job and the user's step, as a technique sees them when it makes its offer.
struct SearchContext {
  const Cpu& cpu;
  const Gpu* gpu;  ///< Null if the model trains on the CPU.
  const Job& job;
  Share share;
  const Traits& traits;
  const Request& request;

  /// Returns why the GPU cannot compute in TF32 or bf16, or an empty string.
  std::string old_gpu_obstacle() const;
  /// Returns why no CUDA graph may be captured, or an empty string.
  std::string graph_obstacle() const;
};

using Candidates = std::vector<Candidate>;

/// A count of the calls that a technique has served, which any thread may raise.
using UseCount = std::atomic<std::int64_t>;

struct Technique {
  std::string key;      ///< Its name in settings, stored reports and AUTOTRAINER_ONLY.
  std::string summary;  ///< One sentence on what it does.
  Serves serves = Serves::step;
  Exactness exactness = Exactness::rounding;
  std::string guard;  ///< One sentence on what must hold at each use; empty if nothing must.
  int order = 0;      ///< The search tries techniques in ascending order, cheap ones first.
  std::optional<int> order_on_cpu = {};    ///< Its place in a search on a CPU, if that is another.
  std::vector<std::string> excludes = {};  ///< Earlier techniques that it cannot join.
  Prior prior = {};

  /// Returns the candidates to try, and none if the step lacks what the technique serves. Without
  /// this function there is one candidate wherever `Traits::obstacles` has the key.
  std::function<Candidates(const SearchContext&)> offer = {};

  // A technique that holds for the whole process reads its present state into settings, and
  // installs or removes itself to match settings.
  std::function<void(Settings&)> read_process = {};
  std::function<void(const Settings&)> write_process = {};
};

/// Adds a technique, and returns its count of uses. Throws if the key is taken.
UseCount& register_technique(Technique technique);

/// Returns all techniques, in the order of the search.
std::vector<const Technique*> techniques();
/// Returns null for an unknown key.
const Technique* find_technique(std::string_view key);
/// Throws for an unknown key.
UseCount& uses_of(std::string_view key);

/// Records that a technique's guard handed a call to stock PyTorch. Returns the message for the
/// user if the technique has not given this reason before, and otherwise an empty string.
std::string note_fallback(std::string_view key, std::string_view reason);
/// Lets every reason be given again, as it should be for a newly prepared model.
void forget_fallbacks();
/// Returns whether a technique has served a call since then.
bool was_used_lately(std::string_view key);

/// Returns the candidate that switches one technique on.
Candidate switch_on(const std::string& key, const std::string& obstacle = {});

/// Returns default settings, with only the techniques of one kind of site as they are in
/// `settings`.
Settings only_of(SiteKind kind, const Settings& settings);

/// Returns the first obstacle that is not empty.
std::string first_of(std::initializer_list<std::string> obstacles);
inline std::string when(bool condition, const char* obstacle) { return condition ? obstacle : ""; }

/// These return what `autotrainer info --techniques` prints.
std::string techniques_text();
std::string techniques_json();

}  // namespace autotrainer
#pragma GCC visibility pop
