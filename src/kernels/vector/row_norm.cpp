// Normalizes rows, and computes the gradients, with each row read from memory once.

#include "kernels/vector/row_norm.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/row_norm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

/// Returns the mean of `term(offset, lanes)` over a row. Long rows are summed in stages.
template <typename Term>
HWY_INLINE float mean_over(Index count, Term term) {
  constexpr Index kPiece = 2048;
  float total = 0;
  for (Index first = 0; first < count; first += kPiece) {
    auto sum = zeros();
    for_each_vector(std::min(kPiece, count - first), [&](Index i, auto lanes) VECTOR_LAMBDA {
      sum += lanes.or_else(term(first + i, lanes), zeros());
    });
    total += sum_of(sum);
  }
  return total / static_cast<float>(count);
}

template <typename Lanes>
HWY_INLINE Vector load_or(float absent, const float* values, Index i, Lanes lanes) {
  return values != nullptr ? lanes.load(values + i) : all(absent);
}

template <typename Lanes>
HWY_INLINE void add_if_wanted(Vector values, float* sums, Index i, Lanes lanes) {
  if (sums != nullptr) {
    lanes.store(lanes.load(sums + i) + values, sums + i);
  }
}

}  // namespace

void forward_rows(const RowNorm norm, const RowNormForward pass, Share rows) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* input = norm.input + (row * norm.columns);
    auto mean = zeros();
    if (pass.means != nullptr) {
      // With the first value taken off, a constant row has exactly its value for a mean.
      pass.means[row] = input[0] + mean_over(norm.columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
                          return lanes.load(input + i) - all(input[0]);
                        });
      mean = all(pass.means[row]);
    }
    const float variance = mean_over(norm.columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
      const auto centred = lanes.load(input + i) - mean;
      return centred * centred;
    });
    const auto scale = all(pass.scales[row] = 1 / std::sqrt(variance + pass.epsilon));
    for_each_vector(norm.columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
      lanes.store(hn::MulAdd((lanes.load(input + i) - mean) * scale,
                             load_or(1, norm.weight, i, lanes), load_or(0, pass.bias, i, lanes)),
                  pass.output + (row * norm.columns) + i);
    });
  }
}

void backward_rows(const RowNorm norm, const RowNormBackward pass, Share rows) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index first = row * norm.columns;
    const auto mean = all(pass.means != nullptr ? pass.means[row] : 0);
    const auto scale = all(pass.scales[row]);
    const auto normal = [&](Index i, auto lanes) VECTOR_LAMBDA {
      return (lanes.load(norm.input + first + i) - mean) * scale;
    };
    const auto weighted = [&](Index i, auto lanes) VECTOR_LAMBDA {
      return lanes.load(pass.grad_output + first + i) * load_or(1, norm.weight, i, lanes);
    };
    const auto shift = all(pass.means != nullptr ? mean_over(norm.columns, weighted) : 0);
    const auto slope = all(mean_over(norm.columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
      return weighted(i, lanes) * normal(i, lanes);
    }));
    for_each_vector(norm.columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
      const auto grad = lanes.load(pass.grad_output + first + i);
      const auto value = normal(i, lanes);
      if (pass.grad_input != nullptr) {
        lanes.store(scale * hn::NegMulAdd(value, slope, weighted(i, lanes) - shift),
                    pass.grad_input + first + i);
      }
      add_if_wanted(grad * value, pass.grad_weight, i, lanes);
      add_if_wanted(grad, pass.grad_bias, i, lanes);
    });
  }
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(forward_rows);
HWY_EXPORT(backward_rows);

void normalize_rows(const RowNorm& norm, const RowNormForward& pass) {
  in_parallel(norm.rows, 2 * norm.rows * norm.columns,
              [&](Share own) { HWY_DYNAMIC_DISPATCH(forward_rows)(norm, pass, own); });
}

void normalize_rows_backward(const RowNorm& norm, const RowNormBackward& pass) {
  const Index parts = parts_for(norm.rows, 2 * norm.rows * norm.columns);
  const PartialSums weights(parts, pass.grad_weight != nullptr ? norm.columns : 0,
                            pass.grad_weight);
  const PartialSums biases(parts, pass.grad_bias != nullptr ? norm.columns : 0, pass.grad_bias);
  in_parts(parts, norm.rows, [&](Share own) {
    auto part = pass;
    part.grad_weight = weights.begin(own.part);
    part.grad_bias = biases.begin(own.part);
    HWY_DYNAMIC_DISPATCH(backward_rows)(norm, part, own);
  });
  weights.finish();
  biases.finish();
}

}  // namespace autotrainer::kernels
#endif
