// Runs the kernels' loops on torch's own threads, with memory from torch's allocator.

#include "kernels/vector/parallel.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/Load.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "kernels/vector/matrix.h"

namespace autotrainer::kernels {
namespace {

constexpr Index kFloatsOfCacheLine = 16;

/// An iterator over the numbers of some parts. `at::parallel_for` is compiled into its caller, and
/// would need torch's own OpenMP in our build, whereas an iterator's loop is compiled into torch.
class PartNumbers {
 public:
  explicit PartNumbers(Index parts) : numbers_(parts) {
    std::iota(numbers_.begin(), numbers_.end(), 0);
    const c10::InferenceMode unseen_by_autograd;
    const auto tensor = at::from_blob(numbers_.data(), {parts}, at::kLong);
    iterator_ = at::TensorIteratorConfig().add_owned_const_input(tensor).build();
  }

  void for_each(c10::function_ref<void(Index)> work) {
    const auto run = [&](char** data, const Index* strides, Index size, Index /*rows*/) {
      for (Index i = 0; i < size; ++i) {
        work(c10::load<Index>(data[0] + (i * strides[0])));
      }
    };
    iterator_.for_each(run, /*grain_size=*/1);
  }

 private:
  std::vector<Index> numbers_;
  at::TensorIterator iterator_;
};

}  // namespace

Index parts_for(Index count, Index floats) {
  constexpr Index kLeastFloats = 1 << 14;
  const Index most = std::min(count, floats / kLeastFloats);
  return most < 2 || at::in_parallel_region() ? 1 : std::min<Index>(most, at::get_num_threads());
}

void in_parts(Index parts, Index count, SharedWork work) {
  if (parts == 1) {
    work({.part = 0, .begin = 0, .end = count});
    return;
  }
  thread_local std::map<Index, PartNumbers> numbers;
  numbers.try_emplace(parts, parts).first->second.for_each([&](Index part) {
    work({.part = part, .begin = count * part / parts, .end = count * (part + 1) / parts});
  });
}

Scratch::Scratch(Index floats) {
  if (floats > 0) {
    auto memory =
        std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(floats * sizeof(float)));
    data_ = static_cast<float*>(memory->get());
    owner_ = std::move(memory);
  }
}

PartialSums::PartialSums(Index parts, Index size, float* total)
    : parts_(parts),
      size_(size),
      total_(total),
      others_((parts - 1) * round_up(size, kFloatsOfCacheLine)) {}

float* PartialSums::begin(Index part) const {
  float* sums =
      part == 0 ? total_ : others_.data() + ((part - 1) * round_up(size_, kFloatsOfCacheLine));
  in_parallel(size_, size_, [&](Share own) { std::fill_n(sums + own.begin, own.size(), 0.0F); });
  return sums;
}

void PartialSums::finish() const {
  in_parallel(size_, size_ * (parts_ - 1), [&](Share own) {
    for (Index part = 1; part < parts_; ++part) {
      const float* sums = others_.data() + ((part - 1) * round_up(size_, kFloatsOfCacheLine));
      add_to(total_ + own.begin, sums + own.begin, own.size());
    }
  });
}

}  // namespace autotrainer::kernels
