#pragma once

// What a kernel returns: its result, or the request that torch handle the call.

#include <functional>
#include <string_view>
#include <type_traits>
#include <variant>

namespace autotrainer {

/// A kernel's answer to a call that it leaves to torch, having changed nothing. That includes every
/// invalid call, so that torch raises its own error.
struct Declined {
  /// A literal for the user. It is empty if the kernel was never meant for such a call.
  std::string_view reason = {};
};

/// The result of an operator that returns `Result`, which is a reference if it works in place.
template <typename Result>
using Attempt = std::variant<
    Declined, std::conditional_t<std::is_reference_v<Result>,
                                 std::reference_wrapper<std::remove_reference_t<Result>>, Result>>;

}  // namespace autotrainer
