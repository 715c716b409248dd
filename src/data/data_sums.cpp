// Sums the values of a tensor, and of a C++ loader's samples.

#include "data/data_sums.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "autotrainer/base/clock.h"

namespace autotrainer {

void add_values(ValueSum& sum, const at::Tensor& tensor) {
  constexpr std::int64_t kAtOnce = 1 << 20;
  if (!tensor.defined() || tensor.is_nested() || tensor.numel() == 0) {
    return;
  }
  auto values = tensor.is_quantized() ? tensor.int_repr() : tensor.detach();
  if (values.layout() != at::kStrided) {
    values = values.to_sparse().coalesce();
    add_values(sum, values.indices());
    values = values.values();
  }
  values = values.is_complex() ? at::view_as_real(values.resolve_conj()) : values;
  for (const auto& part : values.flatten().split(kAtOnce)) {
    const auto count = static_cast<std::size_t>(part.numel());
    if (part.is_floating_point()) {
      sum.add({part.to(at::kCPU, at::kDouble).contiguous().const_data_ptr<double>(), count});
    } else {
      sum.add({part.to(at::kCPU, at::kLong).contiguous().const_data_ptr<std::int64_t>(), count});
    }
  }
}

std::string sum_lines_of(const Loader& loader, const Log& log) {
  constexpr std::int64_t kBatch = 64;
  const auto plain = loader.with({.batch_size = kBatch});
  auto generator = at::globalContext().defaultGenerator(at::kCPU);
  const auto state = generator.get_state();
  const double began = steady_seconds();
  ValueSum inputs;
  ValueSum targets;
  std::string lines;
  const auto add_lines = [&](const std::string& samples) {
    if (!plain.is_random()) {
      lines.append("\n").append(inputs.line("the inputs of " + samples));
    }
    lines.append("\n").append(targets.line("the targets of " + samples));
  };
  std::int64_t read = 0;
  for (const auto& [data, target] : plain) {
    add_values(inputs, plain.is_random() ? at::Tensor() : data);
    add_values(targets, target);
    read += data.size(0);
    if (read == plain.samples()) {
      add_lines("all samples");
    } else if (read == kSamplesAlwaysSummed) {
      add_lines(c10::str("the first ", read, " samples"));
      if (!is_worth_summing(read, plain.samples(), steady_seconds() - began, log)) {
        break;
      }
    }
  }
  generator.set_state(state);
  return lines;
}

}  // namespace autotrainer
