// Lists the windows of each kind of pooling and upsampling, by torch's own formulas.

#include "kernels/pooling.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/AdaptivePooling.h>
#include <ATen/native/Pool.h>
#include <ATen/native/UpSample.h>

#include "kernels/vector/windows.h"

namespace autotrainer::kernels {
namespace {

using at::IntArrayRef;
using at::Tensor;
using Terms = std::vector<Windows::Term>;

/// The lists of windows along a long signal would take more memory than the signal.
constexpr Index kMostTerms = 1 << 15;

bool are_short(IntArrayRef sizes) {
  return std::ranges::max(sizes.slice(sizes.size() - 2)) <= kMostTerms;
}

/// The arguments of max pooling or average pooling.
struct Pooling {
  IntArrayRef kernel;
  IntArrayRef stride;
  IntArrayRef padding;
  IntArrayRef dilation;
  bool rounds_up = false;
  bool counts_padding = false;

  /// Returns no value if torch would refuse the arguments, if a window is empty, or if there
  /// are too many.
  std::optional<Windows> along(const Tensor& input, Index axis) const {
    const auto steps = stride.empty() ? kernel : stride;
    if (!has_values(input, 4) || !covers(kernel, 2, 1) || !covers(steps, 2, 1) ||
        !covers(padding, 2, 0) || !covers(dilation, 2, 1)) {
      return std::nullopt;
    }
    const auto pick = [&](IntArrayRef values) { return values[axis % values.size()]; };
    if (pick(padding) > pick(kernel) / 2) {
      return std::nullopt;
    }
    Windows windows{.sources = input.size(2 + axis)};
    const auto count = at::native::pooling_output_shape<Index>(
        windows.sources, pick(kernel), pick(padding), pick(steps), pick(dilation), rounds_up);
    if (count * pick(kernel) > kMostTerms) {
      return std::nullopt;
    }
    for (Index target = 0; target < count; ++target) {
      const Index first = (target * pick(steps)) - pick(padding);
      auto& terms = windows.of_targets.emplace_back();
      for (Index tap = 0; tap < pick(kernel); ++tap) {
        if (const Index source = first + (tap * pick(dilation));
            source >= 0 && source < windows.sources) {
          terms.push_back({.source = source});
        }
      }
      const Index padded = std::min(pick(kernel), windows.sources + pick(padding) - first);
      windows.divisors.push_back(static_cast<float>(counts_padding ? padded : std::ssize(terms)));
    }
    const bool is_whole = count > 0 && std::ranges::none_of(windows.of_targets, &Terms::empty);
    return is_whole ? std::optional(std::move(windows)) : std::nullopt;
  }
};

Windows adaptive_windows(Index sources, Index targets) {
  Windows windows{.sources = sources};
  for (Index target = 0; target < targets; ++target) {
    auto& terms = windows.of_targets.emplace_back();
    for (Index source = at::native::start_index(target, targets, sources);
         source < at::native::end_index(target, targets, sources); ++source) {
      terms.push_back({.source = source});
    }
    windows.divisors.push_back(static_cast<float>(terms.size()));
  }
  return windows;
}

Windows bilinear_windows(Index sources, Index targets, bool aligns_corners,
                         std::optional<double> scale) {
  const auto ratio =
      at::native::area_pixel_compute_scale<float>(sources, targets, aligns_corners, scale);
  Windows windows{.sources = sources};
  for (Index target = 0; target < targets; ++target) {
    auto& terms = windows.of_targets.emplace_back(2);
    at::native::compute_source_index_and_lambda<float, float>(
        terms[0].source, terms[1].source, terms[0].weight, terms[1].weight, ratio, target, sources,
        targets, aligns_corners);
  }
  return windows;
}

Windows nearest_windows(Index sources, Index targets, std::optional<double> scale) {
  Windows windows{.sources = sources};
  for (Index target = 0; target < targets; ++target) {
    windows.of_targets.push_back(
        {{.source = at::native::nearest_idx(target, sources, targets, scale)}});
  }
  return windows;
}

/// A pass over images, whose result has the given layout.
class WindowPass {
 public:
  WindowPass(const Tensor& input, at::MemoryFormat format, Windows rows, Windows columns)
      : input_(laid_out(input, format)),
        output_(
            new_floats({input.size(0), input.size(1), rows.targets(), columns.targets()}, format)),
        shape_{.images = input.size(0),
               .channels = input.size(1),
               .are_channels_innermost = format == at::MemoryFormat::ChannelsLast,
               .rows = std::move(rows),
               .columns = std::move(columns)} {}

  Tensor sums() const {
    sum_windows(shape_, floats_of(input_), floats_in(output_));
    return output_;
  }

  std::tuple<Tensor, Tensor> maxima() const {
    const Tensor indices =
        at::detail::empty_strided_cpu(output_.sizes(), output_.strides(), at::kLong);
    maximize_windows(shape_, floats_of(input_), floats_in(output_),
                     indices.mutable_data_ptr<Index>());
    return {output_, indices};
  }

 private:
  Tensor input_;
  Tensor output_;
  WindowedImages shape_;
};

Attempt<Tensor> summed(const Tensor& input, Windows rows, Windows columns) {
  if (!are_fp32(input)) {
    return kNotFp32;
  }
  return WindowPass(input, input.suggest_memory_format(), std::move(rows), std::move(columns))
      .sums();
}

/// Returns the gradient of a sum over these windows, whose input had these sizes.
Attempt<Tensor> summed_backward(const Tensor& grad_output, IntArrayRef input_sizes,
                                at::MemoryFormat format, const Windows& rows,
                                const Windows& columns) {
  if (grad_output.sizes() !=
      IntArrayRef({input_sizes[0], input_sizes[1], rows.targets(), columns.targets()})) {
    return Declined{};
  }
  if (!are_fp32(grad_output)) {
    return kNotFp32;
  }
  return WindowPass(grad_output, format, rows.transposed(), columns.transposed()).sums();
}

bool is_upsampling(const Tensor& grad_output, IntArrayRef output_size, IntArrayRef input_sizes) {
  return has_values(grad_output, 4) && grad_output.sizes().slice(2) == output_size &&
         input_sizes.size() == 4 && input_sizes[2] > 0 && input_sizes[3] > 0 &&
         are_short(input_sizes) && are_short(output_size);
}

}  // namespace

Attempt<std::tuple<Tensor, Tensor>> max_pool(const Tensor& input, IntArrayRef kernel,
                                             IntArrayRef stride, IntArrayRef padding,
                                             IntArrayRef dilation, bool rounds_up) {
  const Pooling pooling{.kernel = kernel,
                        .stride = stride,
                        .padding = padding,
                        .dilation = dilation,
                        .rounds_up = rounds_up};
  auto rows = pooling.along(input, 0);
  auto columns = pooling.along(input, 1);
  if (!rows || !columns || rows->sources * columns->sources > kMostPixelsOfMaximum) {
    return Declined{};
  }
  if (!are_fp32(input)) {
    return kNotFp32;
  }
  return WindowPass(input, input.suggest_memory_format(), std::move(*rows), std::move(*columns))
      .maxima();
}

Attempt<Tensor> average_pool(const Tensor& input, IntArrayRef kernel, IntArrayRef stride,
                             IntArrayRef padding, bool rounds_up, bool counts_padding,
                             std::optional<Index> divisor) {
  const Index dilation = 1;
  const Pooling pooling{.kernel = kernel,
                        .stride = stride,
                        .padding = padding,
                        .dilation = dilation,
                        .rounds_up = rounds_up,
                        .counts_padding = counts_padding};
  auto rows = pooling.along(input, 0);
  auto columns = pooling.along(input, 1);
  return rows && columns && !divisor ? summed(input, std::move(*rows), std::move(*columns))
                                     : Declined{};
}

Attempt<Tensor> average_pool_backward(const Tensor& grad_output, const Tensor& input,
                                      IntArrayRef kernel, IntArrayRef stride, IntArrayRef padding,
                                      bool rounds_up, bool counts_padding,
                                      std::optional<Index> divisor) {
  const Index dilation = 1;
  const Pooling pooling{.kernel = kernel,
                        .stride = stride,
                        .padding = padding,
                        .dilation = dilation,
                        .rounds_up = rounds_up,
                        .counts_padding = counts_padding};
  const auto rows = pooling.along(input, 0);
  const auto columns = pooling.along(input, 1);
  if (!rows || !columns || divisor || grad_output.dtype() != input.dtype()) {
    return Declined{};
  }
  return summed_backward(grad_output, input.sizes(), input.suggest_memory_format(), *rows,
                         *columns);
}

Attempt<Tensor> adaptive_pool(const Tensor& input, IntArrayRef output_size) {
  if (!has_values(input, 4) || output_size.size() != 2 || !covers(output_size, 2, 1) ||
      !are_short(input.sizes())) {
    return Declined{};
  }
  return summed(input, adaptive_windows(input.size(2), output_size[0]),
                adaptive_windows(input.size(3), output_size[1]));
}

Attempt<Tensor> adaptive_pool_backward(const Tensor& grad_output, const Tensor& input) {
  if (!has_values(input, 4) || !has_values(grad_output, 4) || !are_short(input.sizes()) ||
      !are_short(grad_output.sizes()) || grad_output.dtype() != input.dtype()) {
    return Declined{};
  }
  return summed_backward(grad_output, input.sizes(), input.suggest_memory_format(),
                         adaptive_windows(input.size(2), grad_output.size(2)),
                         adaptive_windows(input.size(3), grad_output.size(3)));
}

Attempt<Tensor> bilinear_backward(const Tensor& grad_output, IntArrayRef output_size,
                                  IntArrayRef input_sizes, bool aligns_corners,
                                  std::optional<double> row_scale,
                                  std::optional<double> column_scale) {
  if (!is_upsampling(grad_output, output_size, input_sizes)) {
    return Declined{};
  }
  return summed_backward(
      grad_output, input_sizes, grad_output.suggest_memory_format(),
      bilinear_windows(input_sizes[2], output_size[0], aligns_corners, row_scale),
      bilinear_windows(input_sizes[3], output_size[1], aligns_corners, column_scale));
}

Attempt<Tensor> nearest_backward(const Tensor& grad_output, IntArrayRef output_size,
                                 IntArrayRef input_sizes, std::optional<double> row_scale,
                                 std::optional<double> column_scale) {
  if (!is_upsampling(grad_output, output_size, input_sizes)) {
    return Declined{};
  }
  return summed_backward(grad_output, input_sizes, grad_output.suggest_memory_format(),
                         nearest_windows(input_sizes[2], output_size[0], row_scale),
                         nearest_windows(input_sizes[3], output_size[1], column_scale));
}

}  // namespace autotrainer::kernels
