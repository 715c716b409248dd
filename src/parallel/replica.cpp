// Implements what keeps the ranks' copies of a model alike beside c10d's reducer: averaging the
// gradients that it missed, sending buffers, and the checksums of the weights.

#include "parallel/replica.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/text.h"

namespace autotrainer {
namespace {

/// Returns whether the tensor's elements lie in memory of its own, where they can be read.
bool has_plain_elements(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_meta() &&
         !tensor.is_quantized() && !tensor.key_set().has(c10::DispatchKey::Python);
}

/// Returns a random weight for each position in a piece of a parameter. A plain sum would miss
/// elements that are swapped, and changes that cancel, as those of a softmax layer do.
const at::Tensor& checksum_weights() {
  constexpr std::int64_t kPiece = 1 << 18;
  static const auto* const weights = [] {
    const auto generator = at::make_generator<at::CPUGeneratorImpl>(1);
    const auto uniform = at::empty({kPiece}, at::kDouble).uniform_(-1, 1, generator);
    return new at::Tensor((uniform + uniform.sign()) / 1.5);  // No weight is near zero.
  }();
  return *weights;
}

double rounding_error_of(at::ScalarType type) {
  constexpr double kOfShortTypes = 1e-4;  // Their own would hide whole steps.
  if (type == at::kDouble) {
    return std::numeric_limits<double>::epsilon();
  }
  return type == at::kHalf || type == at::kBFloat16 ? kOfShortTypes
                                                    : std::numeric_limits<float>::epsilon();
}

Checksums checksums_of(const NamedTensors& parameters) {
  const c10::InferenceMode unrecorded;
  // The program may be inside a dispatch mode, or a transform of torch.func.
  const c10::impl::ExcludeDispatchKeyGuard no_modes(
      c10::python_ks | c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                            c10::DispatchKey::FuncTorchDynamicLayerBackMode}));
  auto weights = checksum_weights();
  Checksums checksums;
  for (const auto& [name, parameter] : parameters) {
    if (!has_plain_elements(parameter)) {
      continue;
    }
    const auto data = parameter.variable_data();
    const auto flat = (data.is_complex() ? at::view_as_real(data) : data).reshape(-1);
    weights = weights.to(flat.device());
    auto sum = at::zeros({}, weights.options());
    auto squares = at::zeros({}, weights.options());
    double number = 0;
    for (const auto& piece : flat.split(weights.numel())) {
      const auto values = piece.to(at::kDouble);
      sum.add_(values.dot(weights.narrow(0, 0, values.numel())), 1 + (std::sin(number++) / 2));
      squares.add_(values.dot(values));
    }
    const double norm = std::sqrt(squares.item<double>());
    checksums.push_back({.name = name,
                         .sum = sum.item<double>(),
                         .rounding = rounding_error_of(flat.scalar_type()) * norm,
                         .is_trained = parameter.requires_grad()});
  }
  return checksums;
}

bool can_be_sent(const at::Tensor& buffer) {
  return has_plain_elements(buffer) && !buffer.is_inference() &&
         at::has_internal_overlap(buffer) != at::MemOverlap::Yes;
}

std::string describe_buffer(const std::string& name, const at::Tensor& buffer, bool is_unread) {
  return c10::str(name, ' ', buffer.sizes(), ' ', buffer.dtype(), is_unread ? " late" : " early");
}

}  // namespace

void average_gradients(const std::vector<at::Tensor>& parameters, int ranks,
                       const AllReduce& all_reduce) {
  const at::NoGradGuard no_grad;
  std::vector<int> has(parameters.size());
  std::ranges::transform(parameters, has.begin(), [](auto& p) { return p.grad().defined(); });
  const auto holders = at::tensor(has);
  all_reduce(holders);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    auto& grad = parameters[i].mutable_grad();
    if (holders.const_data_ptr<int>()[i] == 0) {
      continue;
    }
    auto sum = grad.defined() ? grad.to_dense() : at::zeros_like(parameters[i]);
    all_reduce(sum.div_(ranks));
    grad = grad.defined() && grad.is_sparse() ? sum.to_sparse(grad.sparse_dim()) : sum;
  }
}

Replica::Replica(const RankLink& link, Broadcast broadcast, NamedTensors parameters)
    : link_(link),
      broadcast_(std::move(broadcast)),
      parameters_(std::move(parameters)),
      check_(link, [this] { return checksums_of(parameters_); }),
      process_(::getpid()) {}

Replica::~Replica() {
  try {
    // A loader's forked worker may free its copy, and must not use the parent's threads or GPU.
    if (::getpid() == process_ && std::uncaught_exceptions() == 0) {
      check_.keep_last();
    }
  } catch (const std::exception&) {
    return;  // The device has failed, which the program has been told.
  }
}

void Replica::warn_of_own_buffer(const std::string& name) {
  if (named_.insert(name).second) {
    link_.log.warn(c10::str("the buffer ", name,
                            " changes its shape or type, so each rank keeps its own while they may "
                            "differ"));
  }
}

void Replica::agree_on_buffers(const NamedTensors& buffers, const std::vector<at::Tensor>& unread) {
  std::vector<Slot> slots;
  std::vector<std::string> lines;
  for (const auto& [name, buffer] : buffers) {
    if (can_be_sent(buffer)) {
      const bool is_unread =
          std::ranges::any_of(unread, [&](auto& each) { return each.is_same(buffer); });
      slots.push_back({.name = name, .view = buffer, .is_early = !is_unread});
      lines.push_back(describe_buffer(name, buffer, is_unread));
    }
  }
  const auto digests = link_.peers.all_gather(digest(join(lines, "\n")));
  if (std::ranges::count(digests, digests.front()) < link_.peers.size) {
    const auto layouts = link_.peers.all_gather(join(lines, "\n"));
    std::erase_if(slots, [&](Slot& slot) {
      const auto is_on_all = [&](auto... is_unread) {
        return std::ranges::all_of(layouts, [&](auto& layout) {
          return (
              contains("\n" + layout, "\n" + describe_buffer(slot.name, slot.view, is_unread)) ||
              ...);
        });
      };
      slot.is_early = !is_on_all(true);
      const bool is_own = !is_on_all(true, false);
      if (is_own) {
        warn_of_own_buffer(slot.name);
      }
      return is_own;
    });
  }
  lay_out(std::move(slots));
}

/// Gives each buffer its place in the message. The early ones come first, so that they can be sent
/// by themselves.
void Replica::lay_out(std::vector<Slot> slots) {
  const c10::InferenceMode writable(false);
  const at::NoGradGuard no_grad;
  const auto padded = [](const Slot& slot) {
    constexpr std::int64_t kAlignment = 16;
    return (static_cast<std::int64_t>(slot.view.nbytes()) + kAlignment - 1) / kAlignment *
           kAlignment;
  };
  std::ranges::sort(slots, {}, [](auto& slot) { return std::pair(!slot.is_early, slot.name); });
  std::int64_t size = 0;
  for (const auto& slot : slots) {
    size += padded(slot);
  }
  const auto device = slots.empty() ? c10::Device(at::kCPU) : slots.front().view.device();
  message_ = at::zeros({size}, at::dtype(at::kByte).device(device));
  slots_.clear();
  early_bytes_ = 0;
  std::int64_t offset = 0;
  for (auto& slot : slots) {
    const auto buffer = slot.view;
    slot.view = message_.narrow(0, offset, static_cast<std::int64_t>(buffer.nbytes()))
                    .view(buffer.scalar_type())
                    .view(buffer.sizes())
                    .copy_(buffer);
    offset += padded(slot);
    early_bytes_ = slot.is_early ? offset : early_bytes_;
    slots_[slot.name] = slot;
  }
}

void Replica::share_buffers(const NamedTensors& buffers, bool all) {
  if (!sends_buffers(all)) {
    return;
  }
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  for (const auto& [name, buffer] : buffers) {
    const auto found = slots_.find(name);
    if (found == slots_.end() || !(all || found->second.is_early) || !can_be_sent(buffer)) {
      continue;
    }
    const auto& view = found->second.view;
    if (buffer.sizes() == view.sizes() && buffer.dtype() == view.dtype()) {
      // The copies bypass autograd, for which batch norm has saved these buffers.
      pairs.emplace_back(buffer.variable_data(), view);
    } else {
      warn_of_own_buffer(name);
    }
  }
  const bool is_source = link_.peers.rank == 0;
  for (std::size_t i = 0; is_source && i < pairs.size(); ++i) {
    pairs[i].second.copy_(pairs[i].first);
  }
  broadcast_(all ? message_ : message_.narrow(0, 0, early_bytes_));
  for (std::size_t i = 0; !is_source && i < pairs.size(); ++i) {
    pairs[i].first.copy_(pairs[i].second);
  }
}

}  // namespace autotrainer
