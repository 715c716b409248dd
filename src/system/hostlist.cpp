// Parses a SLURM host list such as "node[01-04],gpu7" into host names, with limits on their number
// and length.

#include "system/hostlist.h"

#include <algorithm>
#include <stdexcept>

#include "base/format.h"
#include "base/text.h"

namespace autotrainer {
namespace {

using Names = std::vector<std::string>;

constexpr std::string_view kSeparators = ", \t\n";

class HostlistReader {
 public:
  explicit HostlistReader(std::string_view list) : list_(list), rest_(list) {}

  Names read() && {
    Names hosts;
    while (!rest_.empty()) {
      if (at_separator()) {
        rest_.remove_prefix(1);
      } else {
        std::ranges::move(read_pattern(kMostHosts - std::ssize(hosts)), std::back_inserter(hosts));
      }
    }
    return hosts;
  }

 private:
  void expect(bool condition, std::string_view fault) const {
    if (!condition) {
      throw std::invalid_argument(
          fmt::format("The host list '{}' {}. It should look like node[01-04],gpu7.",
                      first_line(list_), fault));
    }
  }

  void expect_room(std::int64_t count, std::int64_t room) const {
    expect(count <= room, "names more hosts than any cluster has");
  }

  bool at_separator() const { return kSeparators.find(rest_.front()) != std::string_view::npos; }

  /// Expands one entry such as "r[1-2]n[3,5]" into every combination. In SLURM's order the last
  /// brackets vary fastest, and among the others the first do.
  Names read_pattern(std::int64_t room) {
    constexpr std::size_t kLongestName = 255;
    Names names = {""};
    while (!rest_.empty() && !at_separator()) {
      const auto parts = rest_.front() == '[' ? read_ranges(room) : Names{read_text()};
      expect_room(std::ssize(names) * std::ssize(parts), room);
      const bool runs_fastest = !contains(rest_.substr(0, rest_.find_first_of(kSeparators)), "[");
      Names longer(names.size() * parts.size());
      for (std::size_t i = 0; i < longer.size(); ++i) {
        longer[i] = runs_fastest ? names[i / parts.size()] + parts[i % parts.size()]
                                 : names[i % names.size()] + parts[i / names.size()];
        expect(longer[i].size() <= kLongestName, "has a name that is too long");
      }
      names = std::move(longer);
    }
    return names;
  }

  std::string read_text() {
    const auto text = rest_.substr(0, std::min(rest_.find_first_of(kSeparators), rest_.find('[')));
    expect(!contains(text, "]"), "has a ']' without a '['");
    rest_.remove_prefix(text.size());
    return std::string(text);
  }

  Names read_ranges(std::int64_t room) {
    const auto close = rest_.find(']');
    expect(close != std::string_view::npos, "has a '[' without a ']'");
    Names numbers;
    for (const auto& range : split(rest_.substr(1, close - 1), ',')) {
      const auto dash = range.find('-');
      const auto low = range.substr(0, dash);
      const auto first = read_number(low);
      const auto last = dash == std::string::npos ? first : read_number(range.substr(dash + 1));
      expect(first <= last, "has a range that runs backwards");
      expect_room(std::ssize(numbers) + last - first + 1, room);
      for (auto number = first; number <= last; ++number) {
        numbers.push_back(fmt::format("{:0{}}", number, low.size()));
      }
    }
    expect(!numbers.empty(), "has empty brackets");
    rest_.remove_prefix(close + 1);
    return numbers;
  }

  std::int64_t read_number(const std::string& digits) const {
    constexpr std::size_t kMostDigits = 18;
    expect(!digits.empty() && digits.find_first_not_of("0123456789") == std::string::npos,
           "has something other than numbers in brackets");
    expect(digits.size() <= kMostDigits, "has a number that is too long");
    return std::stoll(digits);
  }

  std::string_view list_;
  std::string_view rest_;
};

}  // namespace

std::vector<std::string> expand_hosts(std::string_view list) { return HostlistReader(list).read(); }

}  // namespace autotrainer
