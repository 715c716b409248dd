// Computes and compares ValueSum's lines. Their weights and their text are a stored format.

#include "run/value_sum.h"

#include <cmath>
#include <locale>
#include <sstream>

#include "base/format.h"

namespace autotrainer {
namespace {

constexpr std::string_view kSumStart = "sum of ";

/// Returns the value on a scale that is logarithmic beyond 1, so that a feature of large values
/// does not hide an edit to one of small values.
double compressed(double value) {
  constexpr double kForNan = 0.618;
  constexpr double kForInfinity = 100;
  const double size = std::abs(value);
  if (size <= 1 || std::isnan(value)) {
    return size <= 1 ? value : kForNan;
  }
  return std::copysign(std::isinf(value) ? kForInfinity : 1 + std::log(size), value);
}

struct ParsedSum {
  std::string what;
  std::string whole;
  double real = 0;
  double norm = 0;
};

ParsedSum parse_sum(const std::string& line) {
  ParsedSum sum;
  std::istringstream text(line.substr(kSumStart.size()));
  text.imbue(std::locale::classic());
  std::getline(text, sum.what, ':') >> sum.whole >> sum.real >> sum.norm;
  return sum;
}

}  // namespace

std::uint64_t ValueSum::next_weight() {
  auto bits = ++count_ * 0x9e3779b97f4a7c15U;  // The generator is SplitMix64.
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

void ValueSum::add(std::span<const double> values) {
  for (const double value : values) {
    // The weight's size is from 1 to 2 and its sign is random, so that rounding errors cancel.
    const double draw = static_cast<double>(static_cast<std::int64_t>(next_weight())) * 0x1p-63;
    const double term = compressed(value);
    real_ += (draw + std::copysign(1.0, draw)) * term;
    squares_ += term * term;
  }
}

void ValueSum::add(std::span<const std::int64_t> values) {
  for (const auto value : values) {
    whole_ += (next_weight() | 1U) * static_cast<std::uint64_t>(value);
  }
}

std::string ValueSum::line(const std::string& what) const {
  return fmt::format("{}{}: {:016x} {:.12g} {:.3g}", kSumStart, what, whole_, real_,
                     std::sqrt(squares_));
}

bool is_worth_summing(std::int64_t read, std::int64_t samples, double seconds, const Log& log) {
  constexpr double kMostSeconds = 10;
  if (samples > 0 &&
      seconds * static_cast<double>(samples) <= kMostSeconds * static_cast<double>(read)) {
    return true;
  }
  log.info(fmt::format(
      "the data is identified by {} of its samples, as reading all would take long. A resumed or "
      "replayed run may miss edits to the others",
      read));
  return false;
}

bool is_sum_line(const std::string& line) { return line.starts_with(kSumStart); }

std::string edited_values(const std::string& stored, const std::string& now) {
  constexpr double kRounding = 1e-5;  // About a hundred times float32's rounding error.
  const auto before = parse_sum(stored);
  const auto after = parse_sum(now);
  const bool agree =
      before.whole == after.whole && std::abs(before.real - after.real) <= kRounding * before.norm;
  return before.what != after.what || agree ? "" : before.what;
}

}  // namespace autotrainer
