// Computes batch norm and group norm from sums over each channel, block by block.
//
// Both normalize groups of channels. For batch norm a group is one channel of all images, and for
// group norm it is some channels of one image.

#include <cmath>
#include <vector>

#include "kernels/norms.h"
#include "kernels/vector/channels.h"

namespace autotrainer::kernels {
namespace {

using at::Tensor;

/// Whole groups that one thread reduces and then maps, while they are in its cache.
struct NormBlock {
  Channels channels;
  Index group_size = 1;  ///< In channels.
  Index offset = 0;      ///< That of its first value.
  Index first_channel = 0;
  Index first_group = 0;

  double values_of_channel() const {
    return static_cast<double>(channels.images * channels.pixels);
  }
  double values_of_group() const { return values_of_channel() * static_cast<double>(group_size); }
  float weight_of(const float* weights, Index i, float absent = 1) const {
    return weights != nullptr ? weights[first_channel + i] : absent;
  }
};

using BlockWork = c10::function_ref<void(const NormBlock&)>;

struct NormForward {
  const float* input;
  const float* weight;
  const float* bias;
  double epsilon;
  float* output;
  // These have a number for each group.
  float* means;
  float* scales;
  float* variances;
};

void normalize_block(const NormBlock& block, const NormForward& pass) {
  const Index count = block.channels.count;
  std::vector<float> means(count);
  std::vector<float> numbers(count);  // These are the squares, and then the scales.
  std::vector<float> shifts(count);
  moments_of(block.channels, pass.input + block.offset, means.data(), numbers.data());
  for (Index first = 0; first < count; first += block.group_size) {
    const Index last = first + block.group_size;
    double mean = 0;
    double squares = 0;
    for (Index i = first; i < last; ++i) {
      mean += means[i] / static_cast<double>(block.group_size);
    }
    for (Index i = first; i < last; ++i) {
      squares += numbers[i] + (block.values_of_channel() * (means[i] - mean) * (means[i] - mean));
    }
    const Index group = block.first_group + (first / block.group_size);
    const double variance = squares / block.values_of_group();
    pass.means[group] = static_cast<float>(mean);
    pass.variances[group] = static_cast<float>(variance);
    pass.scales[group] = static_cast<float>(1 / std::sqrt(variance + pass.epsilon));
    for (Index i = first; i < last; ++i) {
      means[i] = pass.means[group];
      numbers[i] = pass.scales[group] * block.weight_of(pass.weight, i);
      shifts[i] = block.weight_of(pass.bias, i, 0);
    }
  }
  map_channels(block.channels,
               {.means = means.data(), .scales = numbers.data(), .shifts = shifts.data()},
               pass.input + block.offset, nullptr, pass.output + block.offset);
}

struct NormBackward {
  const float* grad_output;
  const float* input;
  const float* weight;
  const float* means;
  const float* scales;
  float* grad_input;  ///< It may be null.
  // These have a number for each channel of each group.
  float* grad_weights;
  float* grad_biases;
};

void normalize_block_backward(const NormBlock& block, const NormBackward& pass) {
  const Index count = block.channels.count;
  std::vector<float> means(count);
  std::vector<float> slopes(count);
  std::vector<float> shifts(count);
  std::vector<float> gains(count);
  for (Index i = 0; i < count; ++i) {
    means[i] = pass.means[block.first_group + (i / block.group_size)];
  }
  float* sums = pass.grad_biases + (block.first_group * block.group_size);
  float* products = pass.grad_weights + (block.first_group * block.group_size);
  const float* grad = pass.grad_output + block.offset;
  gradient_sums_of(block.channels, grad, pass.input + block.offset, means.data(), sums, products);
  for (Index first = 0; first < count; first += block.group_size) {
    const float scale = pass.scales[block.first_group + (first / block.group_size)];
    double shift = 0;
    double slope = 0;
    for (Index i = first; i < first + block.group_size; ++i) {
      products[i] *= scale;
      gains[i] = scale * block.weight_of(pass.weight, i);
      shift -= static_cast<double>(gains[i]) * sums[i] / block.values_of_group();
      slope -= static_cast<double>(gains[i]) * products[i] * scale / block.values_of_group();
    }
    std::fill_n(&shifts[first], block.group_size, static_cast<float>(shift));
    std::fill_n(&slopes[first], block.group_size, static_cast<float>(slope));
  }
  if (pass.grad_input != nullptr) {
    map_channels(block.channels,
                 {.means = means.data(),
                  .scales = slopes.data(),
                  .shifts = shifts.data(),
                  .grad_scales = gains.data()},
                 pass.input + block.offset, grad, pass.grad_input + block.offset);
  }
}

/// A dense input of batch norm or group norm.
class NormInput {
 public:
  explicit NormInput(const Tensor& input)
      : format(input.suggest_memory_format()),
        all{.images = input.size(0),
            .count = input.size(1),
            .pixels = input.numel() / input.size(0) / input.size(1),
            .image_stride = input.numel() / input.size(0)} {
    all.are_innermost = all.pixels == 1 || format != at::MemoryFormat::Contiguous;
  }

  /// Returns why the kernels cannot take an input, with vectors of a number for each channel.
  static std::optional<Declined> obstacle(const Tensor& input, std::initializer_list<Tensor> each) {
    if (input.dim() < 2 || input.numel() == 0 || !std::ranges::all_of(each, [&](auto& vector) {
          return is_absent_or_vector(vector, input.size(1));
        })) {
      return Declined{};
    }
    if (!are_fp32(input) || !std::ranges::all_of(each, are_fp32<Tensor>)) {
      return kNotFp32;
    }
    const auto format = input.suggest_memory_format();
    // A transposed batch of sequences is common, and torch's kernel suits it.
    const bool is_clear = input.is_contiguous(format) &&
                          (format == at::MemoryFormat::Contiguous || !input.is_contiguous());
    return is_clear ? std::nullopt : std::optional(Declined{});
  }

  void for_each_batch_block(BlockWork work) const {
    if (all.are_innermost) {
      work({.channels = all});
      return;
    }
    const Index fitting = divide_up(kCachedFloats, all.images * all.pixels);
    in_parallel(all.count, all.images * all.image_stride, [&](Share own) {
      for (Index first = own.begin; first < own.end; first += fitting) {
        NormBlock block{.channels = all,
                        .group_size = 1,
                        .offset = first * all.pixels,
                        .first_channel = first,
                        .first_group = first};
        block.channels.count = std::min(fitting, own.end - first);
        work(block);
      }
    });
  }

  void for_each_group_block(Index groups, BlockWork work) const {
    const Index size = all.count / groups;
    const Index together =
        all.are_innermost ? groups : std::min(groups, divide_up(kCachedFloats, size * all.pixels));
    const Index of_image = divide_up(groups, together);
    in_parallel(all.images * of_image, all.images * all.image_stride, [&](Share own) {
      for (Index i = own.begin; i < own.end; ++i) {
        const Index image = i / of_image;
        const Index group = i % of_image * together;
        NormBlock block{.channels = all,
                        .group_size = size,
                        .offset = (image * all.image_stride) + (group * size * all.pixels),
                        .first_channel = group * size,
                        .first_group = (image * groups) + group};
        block.channels.images = 1;
        block.channels.count = std::min(together, groups - group) * size;
        work(block);
      }
    });
  }

  bool has(Index images, Index channels, Index pixels, Index groups) const {
    return all.images == images && all.count == channels && all.pixels == pixels && groups > 0 &&
           channels % groups == 0;
  }

  at::MemoryFormat format;
  Channels all;

 private:
  static constexpr Index kCachedFloats = Index{16} * 1024;
};

void move_average(const Tensor& average, const Tensor& values, double factor, double momentum) {
  float* to = floats_in(average);
  const float* from = floats_of(values);
  for (Index i = 0; to != nullptr && i < values.numel(); ++i) {
    to[i] = static_cast<float>((momentum * factor * from[i]) + ((1 - momentum) * to[i]));
  }
}

bool are_finite(const Tensor& first, const Tensor& second) {
  return is_finite(floats_of(first), first.numel()) && is_finite(floats_of(second), second.numel());
}

bool is_gradient_of(const Tensor& input, const Tensor& grad) {
  return grad.defined() && grad.sizes() == input.sizes() && grad.dtype() == input.dtype();
}

}  // namespace

Attempt<Normalized> batch_norm(const Tensor& input, const OptionalTensor& weight,
                               const OptionalTensor& bias, const OptionalTensor& running_mean,
                               const OptionalTensor& running_variance, bool training,
                               double momentum, double epsilon) {
  const auto mean_average = given(running_mean);
  const auto variance_average = given(running_variance);
  if (!training || mean_average.defined() != variance_average.defined()) {
    return Declined{};
  }
  if (const auto obstacle = NormInput::obstacle(
          input, {given(weight), given(bias), mean_average, variance_average})) {
    return *obstacle;
  }
  const NormInput norm(input);
  const auto output = new_floats(input.sizes(), norm.format);
  const auto means = new_floats({norm.all.count});
  const auto scales = new_floats({norm.all.count});
  const auto variances = new_floats({norm.all.count});
  const NormForward pass{.input = floats_of(input),
                         .weight = floats_of(given(weight)),
                         .bias = floats_of(given(bias)),
                         .epsilon = epsilon,
                         .output = floats_in(output),
                         .means = floats_in(means),
                         .scales = floats_in(scales),
                         .variances = floats_in(variances)};
  norm.for_each_batch_block([&](const NormBlock& block) { normalize_block(block, pass); });
  if (!are_finite(variances, scales)) {
    return kNotFinite;
  }
  const auto values = static_cast<double>(norm.all.images * norm.all.pixels);
  move_average(mean_average, means, 1, momentum);
  move_average(variance_average, variances, values / (values - 1), momentum);
  return Normalized{output, means, scales};
}

Attempt<Gradients> batch_norm_backward(const Tensor& grad_output, const Tensor& input,
                                       const OptionalTensor& weight,
                                       const OptionalTensor& /*running_mean*/,
                                       const OptionalTensor& /*running_variance*/,
                                       const OptionalTensor& means, const OptionalTensor& scales,
                                       bool training, double /*epsilon*/,
                                       std::array<bool, 3> wanted) {
  if (!training || !is_gradient_of(input, grad_output) || !given(means).defined() ||
      !given(scales).defined()) {
    return Declined{};
  }
  if (const auto obstacle =
          NormInput::obstacle(input, {given(weight), given(means), given(scales)})) {
    return *obstacle;
  }
  const NormInput norm(input);
  const auto grad = laid_out(grad_output, norm.format);
  const auto grad_input = new_floats_if(wanted[0], input.sizes(), norm.format);
  const auto grad_weight = new_floats({norm.all.count});
  const auto grad_bias = new_floats({norm.all.count});
  const NormBackward pass{.grad_output = floats_of(grad),
                          .input = floats_of(input),
                          .weight = floats_of(given(weight)),
                          .means = floats_of(given(means)),
                          .scales = floats_of(given(scales)),
                          .grad_input = floats_in(grad_input),
                          .grad_weights = floats_in(grad_weight),
                          .grad_biases = floats_in(grad_bias)};
  norm.for_each_batch_block([&](const NormBlock& block) { normalize_block_backward(block, pass); });
  if (!are_finite(grad_weight, grad_bias)) {
    return kNotFinite;
  }
  return Gradients{grad_input, wanted[1] ? grad_weight : Tensor(),
                   wanted[2] ? grad_bias : Tensor()};
}

Attempt<Normalized> group_norm(const Tensor& input, const OptionalTensor& weight,
                               const OptionalTensor& bias, Index images, Index channels,
                               Index pixels, Index groups, double epsilon) {
  if (const auto obstacle = NormInput::obstacle(input, {given(weight), given(bias)})) {
    return *obstacle;
  }
  const NormInput norm(input);
  if (!norm.has(images, channels, pixels, groups)) {
    return Declined{};
  }
  const auto output = new_floats(input.sizes(), norm.format);
  const auto means = new_floats({images, groups});
  const auto scales = new_floats({images, groups});
  const auto variances = new_floats({images, groups});
  const NormForward pass{.input = floats_of(input),
                         .weight = floats_of(given(weight)),
                         .bias = floats_of(given(bias)),
                         .epsilon = epsilon,
                         .output = floats_in(output),
                         .means = floats_in(means),
                         .scales = floats_in(scales),
                         .variances = floats_in(variances)};
  norm.for_each_group_block(groups, [&](const NormBlock& block) { normalize_block(block, pass); });
  if (!are_finite(variances, scales)) {
    return kNotFinite;
  }
  return Normalized{output, means, scales};
}

Attempt<Gradients> group_norm_backward(const Tensor& grad_output, const Tensor& input,
                                       const Tensor& means, const Tensor& scales,
                                       const OptionalTensor& weight, Index images, Index channels,
                                       Index pixels, Index groups, std::array<bool, 3> wanted) {
  if (const auto obstacle = NormInput::obstacle(input, {given(weight)})) {
    return *obstacle;
  }
  const NormInput norm(input);
  const auto fits = [&](const Tensor& numbers) {
    return are_fp32(numbers) && numbers.is_contiguous() && numbers.numel() == images * groups;
  };
  if (!norm.has(images, channels, pixels, groups) || !is_gradient_of(input, grad_output) ||
      !fits(means) || !fits(scales)) {
    return Declined{};
  }
  const auto grad = laid_out(grad_output, norm.format);
  const auto grad_input = new_floats_if(wanted[0], input.sizes(), norm.format);
  const auto weights = new_floats({images, channels});
  const auto biases = new_floats({images, channels});
  const NormBackward pass{.grad_output = floats_of(grad),
                          .input = floats_of(input),
                          .weight = floats_of(given(weight)),
                          .means = floats_of(means),
                          .scales = floats_of(scales),
                          .grad_input = floats_in(grad_input),
                          .grad_weights = floats_in(weights),
                          .grad_biases = floats_in(biases)};
  norm.for_each_group_block(groups,
                            [&](const NormBlock& block) { normalize_block_backward(block, pass); });
  if (!are_finite(weights, biases)) {
    return kNotFinite;
  }
  return Gradients{grad_input, wanted[1] ? weights.sum(0) : Tensor(),
                   wanted[2] ? biases.sum(0) : Tensor()};
}

}  // namespace autotrainer::kernels
