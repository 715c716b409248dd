#pragma once

#include <autotrainer/autotrainer.h>
#include <torch/torch.h>

#include <fstream>
#include <iterator>
#include <utility>

/// The training rows and the test rows of a file that export_digits.py wrote.
inline std::pair<autotrainer::Batch, autotrainer::Batch> read_digits(const char* path) {
  std::ifstream file(path);
  const std::vector<float> numbers(std::istream_iterator<float>(file), {});
  TORCH_CHECK(!numbers.empty() && file.eof() && numbers.size() % 65 == 0, path,
              " is not a file that export_digits.py wrote");
  const auto rows = torch::tensor(numbers).view({-1, 65});
  const auto as_batch = [](const torch::Tensor& some) -> autotrainer::Batch {
    return {.data = some.slice(1, 0, 64) / 16, .target = some.select(1, 64).to(torch::kLong)};
  };
  const auto held_out = torch::arange(rows.size(0)) % 5 == 0;
  return {as_batch(rows.index({~held_out})), as_batch(rows.index({held_out}))};
}
