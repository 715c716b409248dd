// Copies 4-D tensors from one layout to another, and shares such loops among torch's threads.

#include "kernels/relayout.h"

#include <ATen/ATen.h>
#include <ATen/TensorIterator.h>
#include <c10/util/Load.h>

#include <algorithm>

namespace autotrainer {

void for_each_in_parallel(std::int64_t count, std::int64_t floats_for_each, IndexedWork work) {
  const auto grain = std::max<std::int64_t>(1, at::internal::GRAIN_SIZE / floats_for_each);
  if (count <= grain) {
    for (std::int64_t index = 0; index < count; ++index) {
      work(index);
    }
    return;
  }
  // at::parallel_for is compiled into its caller, and would need torch's own OpenMP in our build.
  const auto indices = at::arange(count, at::TensorOptions(at::kCPU).dtype(at::kLong));
  // The indices have one dimension, so the iterator's second one has a single row.
  const auto run = [&](char** data, const std::int64_t* strides, std::int64_t size,
                       std::int64_t /*rows*/) {
    for (std::int64_t i = 0; i < size; ++i) {
      work(c10::load<std::int64_t>(data[0] + (i * strides[0])));
    }
  };
  at::TensorIteratorConfig().add_const_input(indices).build().for_each(run, grain);
}

void copy_by_channel(const at::Tensor& to, const at::Tensor& from, IndexedWork before) {
  const auto sizes = to.sizes();
  const auto to_strides = to.strides();
  const auto from_strides = from.strides();
  auto* target = to.data_ptr<float>();
  const auto* source = from.const_data_ptr<float>();
  for_each_in_parallel(sizes[0], to.numel() / sizes[0], [&](std::int64_t index) {
    before(index);
    const auto channels = sizes[1];
    const auto out_step = to_strides[1];
    const auto in_step = from_strides[1];
    for (std::int64_t pixel = 0; pixel < sizes[2] * sizes[3]; ++pixel) {
      const auto offset = [&](at::IntArrayRef strides) {
        return (index * strides[0]) + (pixel / sizes[3] * strides[2]) +
               (pixel % sizes[3] * strides[3]);
      };
      auto* out = target + offset(to_strides);
      const auto* in = source + offset(from_strides);
      for (std::int64_t channel = 0; channel < channels; ++channel) {
        out[channel * out_step] = in[channel * in_step];
      }
    }
  });
}

at::Tensor pixel_by_pixel(const at::Tensor& images) {
  if (images.is_contiguous(at::MemoryFormat::ChannelsLast)) {
    return images.permute({0, 2, 3, 1});
  }
  const auto relaid = at::empty(images.sizes(), images.options(), at::MemoryFormat::ChannelsLast);
  copy_by_channel(relaid, images);
  return relaid.permute({0, 2, 3, 1});
}

}  // namespace autotrainer
