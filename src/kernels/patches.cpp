// Converts a 2-D convolution's inputs, weights and outputs to and from matrices (im2col), leaving
// out the filter taps that only ever read padding.

#include "kernels/patches.h"

#include <ATen/ATen.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <span>

#include "kernels/relayout.h"

namespace autotrainer {
namespace {

/// The compiler vectorizes this: only an exponent of all ones carries into the sign's place.
bool are_all_finite(std::span<const float> values) {
  constexpr std::uint32_t kExponent = 0x7f800000;
  constexpr std::uint32_t kExponentsOne = 0x00800000;
  std::uint32_t carries = 0;
  for (const float value : values) {
    carries |= (std::bit_cast<std::uint32_t>(value) & kExponent) + kExponentsOne;
  }
  return carries >> 31 == 0;
}

}  // namespace

bool has_finite_sum(const at::Tensor& tensor) { return std::isfinite(tensor.sum().item<float>()); }

std::int64_t Axis::outputs() const {
  const auto slack = size + (2 * padding) - (dilation * (kernel - 1)) - 1;
  return stride < 1 || dilation < 1 || padding < 0 || slack < 0 ? 0 : (slack / stride) + 1;
}

std::int64_t Axis::source(std::int64_t output, std::int64_t tap) const {
  const auto position = (output * stride) - padding + (tap * dilation);
  return position >= 0 && position < size ? position : -1;
}

Patches::Taps Patches::live_taps(const Axis& axis) {
  std::int64_t first = axis.kernel - 1;
  std::int64_t last = 0;
  for (std::int64_t tap = 0; tap < axis.kernel; ++tap) {
    for (std::int64_t output = 0; output < axis.outputs(); ++output) {
      if (axis.source(output, tap) >= 0) {
        first = std::min(first, tap);
        last = tap;
      }
    }
  }
  return {.first = first, .count = std::max<std::int64_t>(1, last - first + 1)};
}

Patches::Patches(const Axis& height, const Axis& width, bool channels_innermost)
    : height_(height),
      width_(width),
      rows_(live_taps(height)),
      columns_(live_taps(width)),
      channels_innermost_(channels_innermost || leaves_out_taps()) {
  for (std::int64_t pixel = 0; pixel < height.outputs() * width.outputs(); ++pixel) {
    for (std::int64_t tap = 0; tap < taps(); ++tap) {
      const auto y = height.source(pixel / width.outputs(), rows_.first + (tap / columns_.count));
      const auto x = width.source(pixel % width.outputs(), columns_.first + (tap % columns_.count));
      sources_.push_back(y < 0 || x < 0 ? -1 : (y * width.size) + x);
    }
  }
}

template <typename Visit>
void Patches::for_each_tap(std::int64_t images, std::int64_t channels, Visit visit) const {
  const auto entries = std::ssize(sources_);
  for_each_in_parallel(images, floats_for_image(channels), [&](std::int64_t image) {
    for (std::int64_t entry = 0; entry < entries; ++entry) {
      if (const auto pixel = sources_[entry]; pixel >= 0) {
        const auto tap = entry % taps();
        const auto row = ((image * entries) + entry - tap) * channels;
        visit(row + (channels_innermost_ ? tap * channels : tap), channels_innermost_ ? 1 : taps(),
              ((image * height_.size * width_.size) + pixel) * channels);
      }
    }
  });
}

at::Tensor Patches::unfold(const at::Tensor& input) const {
  const auto channels = input.size(1);
  const auto pixels = pixel_by_pixel(input);
  auto rows = at::zeros({input.size(0) * height_.outputs() * width_.outputs(), channels * taps()},
                        input.options());
  const auto* from = pixels.const_data_ptr<float>();
  auto* to = rows.data_ptr<float>();
  for_each_tap(input.size(0), channels, [=](auto row, auto step, auto pixel) {
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      to[row + (channel * step)] = from[pixel + channel];
    }
  });
  return rows;
}

at::Tensor Patches::fold(const at::Tensor& rows, at::IntArrayRef input_sizes) const {
  const auto channels = input_sizes[1];
  const auto pixels =
      at::zeros({input_sizes[0], height_.size, width_.size, channels}, rows.options());
  const auto dense = rows.contiguous();
  const auto* from = dense.const_data_ptr<float>();
  auto* to = pixels.data_ptr<float>();
  for_each_tap(input_sizes[0], channels, [=](auto row, auto step, auto pixel) {
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      to[pixel + channel] += from[row + (channel * step)];
    }
  });
  return pixels.permute({0, 3, 1, 2});
}

at::Tensor Patches::live_part(const at::Tensor& weight) const {
  return weight.narrow(2, rows_.first, rows_.count).narrow(3, columns_.first, columns_.count);
}

at::Tensor Patches::filters(const at::Tensor& weight, bool checks) const {
  checks = checks && leaves_out_taps();
  const auto live = live_part(weight);
  const auto as_matrix = [&](const at::Tensor& all) {
    return (channels_innermost_ ? all.permute({0, 2, 3, 1}) : all).reshape({weight.size(0), -1});
  };
  if (!channels_innermost_ || !weight.is_contiguous() || height_.kernel * width_.kernel == 1) {
    return checks && !has_finite_sum(weight) ? at::Tensor() : as_matrix(live);
  }
  // The live taps lie in every cache line of such weights, so the check shares their one pass.
  const auto gathered = at::empty(live.sizes(), weight.options(), at::MemoryFormat::ChannelsLast);
  const std::span values(weight.const_data_ptr<float>(), weight.numel());
  const auto length = weight.numel() / weight.size(0);
  std::atomic<bool> is_finite = true;
  copy_by_channel(gathered, live, [&](std::int64_t filter) {
    if (checks && !are_all_finite(values.subspan(filter * length, length))) {
      is_finite = false;
    }
  });
  return is_finite ? as_matrix(gathered) : at::Tensor();
}

at::Tensor Patches::as_weight(const at::Tensor& filters, at::IntArrayRef sizes,
                              at::MemoryFormat format) const {
  auto live = channels_innermost_
                  ? filters.view({sizes[0], rows_.count, columns_.count, -1}).permute({0, 3, 1, 2})
                  : filters.view({sizes[0], -1, rows_.count, columns_.count});
  if (live.sizes() == sizes && live.is_contiguous(format)) {
    // Dimensions of size 1 get the strides that torch would give them.
    return format == at::MemoryFormat::Contiguous
               ? live.as_strided(sizes, c10::contiguous_strides(sizes))
               : live.as_strided(sizes, c10::get_channels_last_strides_2d(sizes));
  }
  auto weight = at::empty(sizes, filters.options(), format);
  auto* values = weight.data_ptr<float>();
  const auto length = weight.numel() / sizes[0];
  copy_by_channel(live_part(weight), live, [&](std::int64_t filter) {
    std::fill_n(values + (filter * length), leaves_out_taps() ? length : 0, 0.0F);
  });
  return weight;
}

at::Tensor Patches::as_output(const at::Tensor& rows) const {
  return rows.view({-1, height_.outputs(), width_.outputs(), rows.size(1)}).permute({0, 3, 1, 2});
}

}  // namespace autotrainer
