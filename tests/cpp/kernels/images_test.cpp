// The kernels for images agree with float64 on every instruction set, and stay within their memory.

#include "kernels/convolution.h"
#include "kernels/norms.h"
#include "kernels/pooling.h"
#include "random_calls.h"

namespace kernel_tests {
namespace kernels = autotrainer::kernels;
namespace {

struct ConvSizes {
  Index inputs;
  Index outputs;
  std::vector<Index> pixels;
  std::vector<Index> kernel;
  Index stride = 1;
  Index padding = 0;
  Index dilation = 1;
  bool transposed = false;
  bool depthwise = false;
};

void check_convolution(Dice& dice, kernels::ConvKind kind, const ConvSizes& sizes) {
  const Index groups = sizes.depthwise ? sizes.inputs : 1;
  const Index outputs = sizes.depthwise ? sizes.inputs : sizes.outputs;
  const auto input =
      dice.values({dice.between(2, 5), sizes.inputs, sizes.pixels[0], sizes.pixels[1]});
  const auto weight = dice.values({sizes.transposed ? sizes.inputs : outputs,
                                   (sizes.transposed ? outputs : sizes.inputs) / groups,
                                   sizes.kernel[0], sizes.kernel[1]});
  const auto bias = at::randn({outputs});
  const Index extra = sizes.transposed ? dice.between(0, sizes.stride - 1) : 0;
  const kernels::ConvGeometry geometry{.stride = sizes.stride,
                                       .padding = sizes.padding,
                                       .dilation = sizes.dilation,
                                       .transposed = sizes.transposed,
                                       .output_padding = extra,
                                       .groups = groups};
  const auto output = served(kernels::convolution(kind, input, weight, bias, geometry));
  const auto slope = dice.values(output.sizes());
  const auto gradients =
      kernels::convolution_backward(kind, slope, input, weight, geometry, {true, true, true});
  const auto stock = [&](const Tensors& each) {
    return at::convolution(each[0], each[1], each[2], sizes.stride, sizes.padding, sizes.dilation,
                           sizes.transposed, extra, groups);
  };
  check_passes(output, slope, listed(served(gradients)), stock, {input, weight, bias});
}

std::vector<Index> two_between(Dice& dice, Index least, Index most) {
  return {dice.between(least, most), dice.between(least, most)};
}

Tensor some_images(Dice& dice, Index channels) {
  return dice.values({dice.between(2, 6), channels, dice.between(5, 30), dice.between(5, 30)});
}

}  // namespace

TEST_CASE("convolutions of any geometry") {
  on_every_target(24, [](Dice& dice) {
    check_convolution(dice, kernels::ConvKind::other,
                      {.inputs = dice.between(2, 35),
                       .outputs = dice.between(1, 70),
                       .pixels = two_between(dice, 18, 22),
                       .kernel = two_between(dice, 1, 4),
                       .stride = dice.between(1, 2),
                       .padding = dice.between(0, 3),
                       .dilation = dice.between(1, 2),
                       .transposed = dice.flip(),
                       .depthwise = dice.flip()});
  });
}

TEST_CASE("convolutions in Winograd's tiles, and with weights that all threads share") {
  on_every_target(6, [](Dice& dice) {
    const Index least = dice.between(0, 2) == 0 ? 135 : 8;
    check_convolution(dice, kernels::ConvKind::other,
                      {.inputs = least + dice.between(0, 20),
                       .outputs = least + dice.between(0, 20),
                       .pixels = two_between(dice, 16, 19),
                       .kernel = {3, 3},
                       .stride = dice.between(0, 3) == 0 ? 2 : 1,
                       .padding = dice.between(0, 2)});
  });
}

TEST_CASE("strided convolutions in Winograd's tiles") {
  on_every_target(4, [](Dice& dice) {
    const bool transposed = dice.flip();
    check_convolution(dice, kernels::ConvKind::other,
                      {.inputs = dice.between(16, 70),
                       .outputs = dice.between(16, 50),
                       .pixels = transposed ? two_between(dice, 19, 20) : two_between(dice, 38, 41),
                       .kernel = {4, 4},
                       .stride = 2,
                       .padding = dice.between(1, 2),
                       .dilation = 1,
                       .transposed = transposed});
  });
}

TEST_CASE("convolutions on tiny feature maps") {
  on_every_target(12, [](Dice& dice) {
    check_convolution(dice, kernels::ConvKind::small,
                      {.inputs = dice.between(20, 150),
                       .outputs = dice.between(20, 150),
                       .pixels = two_between(dice, 1, 4),
                       .kernel = {3, 3},
                       .stride = dice.between(1, 2),
                       .padding = 1});
  });
}

TEST_CASE("batch norm") {
  on_every_target(8, [](Dice& dice) {
    const auto input = some_images(dice, dice.between(2, 70));
    const auto weight = at::randn({input.size(1)});
    const auto bias = at::randn({input.size(1)});
    const auto slope = dice.values(input.sizes());
    const auto [output, means, scales] =
        served(kernels::batch_norm(input, weight, bias, {}, {}, true, 0.1, 1e-5));
    const auto gradients = kernels::batch_norm_backward(slope, input, weight, {}, {}, means, scales,
                                                        true, 1e-5, {true, true, true});
    const auto stock = [](const Tensors& each) {
      return at::batch_norm(each[0], each[1], each[2], {}, {}, true, 0.1, 1e-5, false);
    };
    check_passes(output, slope, listed(served(gradients)), stock, {input, weight, bias});
  });
}

TEST_CASE("group norm") {
  on_every_target(8, [](Dice& dice) {
    const Index groups = dice.between(1, 7);
    const Index channels = groups * dice.between(2, 11);
    const auto input = some_images(dice, channels);
    const Index images = input.size(0);
    const Index pixels = input.size(2) * input.size(3);
    const auto weight = at::randn({channels});
    const auto bias = at::randn({channels});
    const auto slope = dice.values(input.sizes());
    const auto [output, means, scales] =
        served(kernels::group_norm(input, weight, bias, images, channels, pixels, groups, 1e-5));
    const auto gradients = kernels::group_norm_backward(
        slope, input, means, scales, weight, images, channels, pixels, groups, {true, true, true});
    const auto stock = [&](const Tensors& each) {
      return at::group_norm(each[0].contiguous(), groups, each[1], each[2]);
    };
    check_passes(output, slope, listed(served(gradients)), stock, {input, weight, bias});
  });
}

TEST_CASE("pooling") {
  on_every_target(8, [](Dice& dice) {
    const auto input = some_images(dice, dice.between(1, 70));
    const auto kernel = two_between(dice, 2, 4);
    const auto stride = two_between(dice, 1, 3);
    const bool rounds_up = dice.flip();
    check_close(listed(served(kernels::max_pool(input, kernel, stride, 1, 1, rounds_up))),
                listed(at::max_pool2d_with_indices(input, kernel, stride, 1, 1, rounds_up)));
    auto output = served(kernels::average_pool(input, kernel, stride, 1, rounds_up, true, {}));
    auto slope = dice.values(output.sizes());
    check_passes(
        output, slope,
        {served(
            kernels::average_pool_backward(slope, input, kernel, stride, 1, rounds_up, true, {}))},
        [&](const Tensors& each) { return at::avg_pool2d(each[0], kernel, stride, 1, rounds_up); },
        {input});
    output = served(kernels::adaptive_pool(input, kernel));
    slope = dice.values(output.sizes());
    check_passes(output, slope, {served(kernels::adaptive_pool_backward(slope, input))},
                 [&](const Tensors& each) { return at::adaptive_avg_pool2d(each[0], kernel); },
                 {input});
  });
}

TEST_CASE("the gradients of upsampling") {
  on_every_target(6, [](Dice& dice) {
    const auto slope = some_images(dice, dice.between(1, 40));
    const auto size = slope.sizes().slice(2);
    const std::vector sizes = {slope.size(0), slope.size(1), dice.between(1, 20),
                               dice.between(1, 20)};
    const bool aligns = dice.flip();
    check_close({served(kernels::bilinear_backward(slope, size, sizes, aligns, {}, {})),
                 served(kernels::nearest_backward(slope, size, sizes, {}, {}))},
                {at::upsample_bilinear2d_backward(slope.to(at::kDouble), size, sizes, aligns),
                 at::upsample_nearest2d_backward(slope.to(at::kDouble), size, sizes)});
  });
}

}  // namespace kernel_tests
