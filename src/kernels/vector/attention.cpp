// Computes attention head by head, for one block of queries after another.

#include "kernels/vector/attention.h"

#include <atomic>
#include <cmath>

#include "kernels/vector/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/attention.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

constexpr Index kBlockQueries = 48;

/// A matrix of one thread, whose rows are padded to whole vectors.
struct OwnMatrix {
  OwnMatrix(Index height, Index width)
      : memory(height * spread_stride(width)), rows{memory.data(), spread_stride(width)} {}

  Scratch memory;
  Rows rows;
};

/// What both passes do for one head. A thread takes it through each of its heads in turn.
class Head {
 public:
  explicit Head(const Attention& attention)
      : all_(attention),
        keys_across_(attention.key_features, attention.keys),
        scores_(kBlockQueries, attention.keys),
        factors_(attention.keys) {}

  void begin(Index number) {
    number_ = number;
    copy_matrix(read(all_.key).transposed(), all_.key_features, all_.keys, keys_across_.rows);
  }

  Matrix read(const Heads<const float>& heads) const { return {own(heads), heads.row_stride}; }
  Rows written(const Heads<float>& heads) const { return {own(heads), heads.row_stride}; }
  Rows scores() const { return scores_.rows; }

  /// Returns the number of keys that the queries before this one can see.
  Index keys_before(Index query) const {
    return all_.is_causal ? std::min(all_.keys, query) : all_.keys;
  }

  /// Computes the scaled and masked scores of some queries. Returns whether they were finite.
  bool score(Share queries) const {
    const Index keys = keys_before(queries.end);
    multiply({.rows = queries.size(),
              .columns = keys,
              .depth = all_.key_features,
              .left = read(all_.query).from(queries.begin, 0),
              .right = keys_across_.rows.read(),
              .out = scores()});
    const auto scale = all(all_.scale);
    auto marks = zeros();
    for (Index query = queries.begin; query < queries.end; ++query) {
      float* row = scores().row(query - queries.begin);
      const float* mask = all_.mask.data != nullptr ? read(all_.mask).from(query, 0).data : nullptr;
      for_each_vector(keys, [&](Index i, auto lanes) VECTOR_LAMBDA {
        auto score = lanes.load(row + i) * scale;
        marks = hn::Or(marks, hn::Sub(score, score));
        score += mask != nullptr ? lanes.load(mask + i) : zeros();
        marks = hn::Or(marks, hn::VecFromMask(kFloats, hn::IsNaN(score)));
        AllLanes::store(score, row + i);
      });
      std::fill(row + keys_before(query + 1), row + keys, -kInfinity);
    }
    return sum_of(marks) == 0;
  }

  /// Returns what dropout multiplies the first weights of a query by, or null without dropout.
  const float* dropout_factors(Index query, Index keys) const {
    if (all_.kept == nullptr) {
      return nullptr;
    }
    const std::uint8_t* kept = all_.kept + (((number_ * all_.queries) + query) * all_.keys);
    const hn::Rebind<std::uint8_t, FloatTag> bytes;
    const hn::RebindToSigned<FloatTag> integers;
    Index i = 0;
    for (; i + kLanes <= keys; i += kLanes) {
      const auto ones = hn::ConvertTo(kFloats, hn::PromoteTo(integers, hn::LoadU(bytes, kept + i)));
      AllLanes::store(ones * all(all_.kept_scale), factors_.data() + i);
    }
    for (; i < keys; ++i) {
      factors_.data()[i] = static_cast<float>(kept[i]) * all_.kept_scale;
    }
    return factors_.data();
  }

 private:
  template <typename Float>
  Float* own(const Heads<Float>& heads) const {
    return heads.data + (number_ / all_.heads * heads.batch_stride) +
           (number_ % all_.heads * heads.head_stride);
  }

  Attention all_;
  Index number_ = 0;
  OwnMatrix keys_across_;
  OwnMatrix scores_;
  Scratch factors_;
};

template <typename Lanes>
HWY_INLINE Vector dropped(Vector values, const float* factors, Index i, Lanes lanes) {
  return factors != nullptr ? values * lanes.load(factors + i) : values;
}

bool are_rows_finite(Matrix matrix, Index rows, Index columns) {
  auto marks = zeros();
  for (Index row = 0; row < rows; ++row) {
    for_each_vector(columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
      const auto values = lanes.load(matrix.from(row, i).data);
      marks = hn::Or(marks, hn::Sub(values, values));
    });
  }
  return sum_of(marks) == 0;
}

/// Turns a row of scores into weights, and returns the logarithm of their sum. A query that sees
/// no key gets zeros, as in torch.
float weigh(float* row, Index keys, const float* factors) {
  const float largest = largest_of(row, keys);
  if (largest == -kInfinity) {
    std::fill_n(row, keys, 0.0F);
    return 0;
  }
  const float sum = exponentiate(row, keys, largest, row);
  for_each_vector(keys, [&](Index i, auto lanes) VECTOR_LAMBDA {
    AllLanes::store(dropped(lanes.load(row + i) * all(1 / sum), factors, i, lanes), row + i);
  });
  return largest + std::log(sum);
}

/// Turns a row of scores into the weights that dropout has left, and the row of those weights'
/// gradients into the gradients of the scores.
void weigh_backward(float* row, float* grads, Index keys, float log_sum, const float* factors) {
  // A mask of huge numbers rounds the logarithm away, so the powers are summed again.
  const float sum = exponentiate(row, keys, log_sum, row);
  const auto scale = all(sum > 0 ? 1 / sum : 0);
  auto products = zeros();
  for_each_vector(keys, [&](Index i, auto lanes) VECTOR_LAMBDA {
    const auto grad = dropped(lanes.load(grads + i), factors, i, lanes);
    products = hn::MulAdd(lanes.load(row + i), grad, products);
  });
  const auto mean = all(sum_of(products)) * scale;
  for_each_vector(keys, [&](Index i, auto lanes) VECTOR_LAMBDA {
    const auto weights = lanes.load(row + i) * scale;
    AllLanes::store(weights * (dropped(lanes.load(grads + i), factors, i, lanes) - mean),
                    grads + i);
    AllLanes::store(dropped(weights, factors, i, lanes), row + i);
  });
}

void scale_rows(Rows matrix, Index rows, Index columns, float scale) {
  for (Index row = 0; row < rows; ++row) {
    for_each_vector(columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
      lanes.store(lanes.load(matrix.row(row) + i) * all(scale), matrix.row(row) + i);
    });
  }
}

void clear_rows(Rows matrix, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) {
    std::fill_n(matrix.row(row), columns, 0.0F);
  }
}

Share block_at(Index first, const Attention& attention) {
  return {.begin = first, .end = std::min(attention.queries, first + kBlockQueries)};
}

/// The backward pass of one thread's heads.
class HeadBackward {
 public:
  HeadBackward(const Attention& attention, Heads<const float> grad_output,
               Heads<const float> log_sums, const AttentionGradients& gradients)
      : all_(attention),
        grad_output_(grad_output),
        log_sums_(log_sums),
        gradients_(gradients),
        head_(attention),
        values_across_(attention.value_features, attention.keys),
        grads_(kBlockQueries, attention.keys) {}

  bool run(Index number) {
    head_.begin(number);
    copy_matrix(head_.read(all_.value).transposed(), all_.value_features, all_.keys,
                values_across_.rows);
    clear_rows(head_.written(gradients_.key), all_.keys, all_.key_features);
    clear_rows(head_.written(gradients_.value), all_.keys, all_.value_features);
    bool finite = are_rows_finite(head_.read(grad_output_), all_.queries, all_.value_features);
    for (Index first = 0; first < all_.queries; first += kBlockQueries) {
      finite &= find_score_gradients(block_at(first, all_));
      add_products(block_at(first, all_));
    }
    scale_rows(head_.written(gradients_.query), all_.queries, all_.key_features, all_.scale);
    scale_rows(head_.written(gradients_.key), all_.keys, all_.key_features, all_.scale);
    return finite;
  }

 private:
  bool find_score_gradients(Share queries) const {
    const Index keys = head_.keys_before(queries.end);
    const bool finite = head_.score(queries);
    multiply({.rows = queries.size(),
              .columns = keys,
              .depth = all_.value_features,
              .left = head_.read(grad_output_).from(queries.begin, 0),
              .right = values_across_.rows.read(),
              .out = grads_.rows});
    for (Index query = queries.begin; query < queries.end; ++query) {
      const Index row = query - queries.begin;
      weigh_backward(head_.scores().row(row), grads_.rows.row(row), keys,
                     *head_.read(log_sums_).from(query, 0).data,
                     head_.dropout_factors(query, keys));
    }
    if (gradients_.scores.data != nullptr) {
      copy_matrix(grads_.rows.read(), queries.size(), keys,
                  head_.written(gradients_.scores).from(queries.begin, 0));
    }
    return finite;
  }

  void add_products(Share queries) const {
    const Index keys = head_.keys_before(queries.end);
    const Rows grad_key = head_.written(gradients_.key);
    const Rows grad_value = head_.written(gradients_.value);
    multiply({.rows = keys,
              .columns = all_.value_features,
              .depth = queries.size(),
              .left = head_.scores().read().transposed(),
              .right = head_.read(grad_output_).from(queries.begin, 0),
              .out = grad_value,
              .start = grad_value.read()});
    multiply({.rows = keys,
              .columns = all_.key_features,
              .depth = queries.size(),
              .left = grads_.rows.read().transposed(),
              .right = head_.read(all_.query).from(queries.begin, 0),
              .out = grad_key,
              .start = grad_key.read()});
    multiply({.rows = queries.size(),
              .columns = all_.key_features,
              .depth = keys,
              .left = grads_.rows.read(),
              .right = head_.read(all_.key),
              .out = head_.written(gradients_.query).from(queries.begin, 0)});
  }

  Attention all_;
  Heads<const float> grad_output_;
  Heads<const float> log_sums_;
  AttentionGradients gradients_;
  Head head_;
  OwnMatrix values_across_;
  OwnMatrix grads_;
};

}  // namespace

bool forward_heads(const Attention& all, Share heads, Heads<float> output, Heads<float> log_sums) {
  Head head(all);
  bool finite = true;
  for (Index number = heads.begin; number < heads.end; ++number) {
    head.begin(number);
    finite &= are_rows_finite(head.read(all.key), all.keys, all.key_features) &&
              are_rows_finite(head.read(all.value), all.keys, all.value_features);
    for (Index first = 0; first < all.queries; first += kBlockQueries) {
      const Share queries = block_at(first, all);
      const Index keys = head.keys_before(queries.end);
      finite &= head.score(queries);
      for (Index query = first; query < queries.end; ++query) {
        const float log_sum =
            weigh(head.scores().row(query - first), keys, head.dropout_factors(query, keys));
        *head.written(log_sums).row(query) = log_sum;
        finite &= std::isfinite(log_sum);
      }
      multiply({.rows = queries.size(),
                .columns = all.value_features,
                .depth = keys,
                .left = head.scores().read(),
                .right = head.read(all.value),
                .out = head.written(output).from(first, 0)});
    }
  }
  return finite;
}

bool backward_heads(const Attention& all, Share heads, Heads<const float> grad_output,
                    Heads<const float> log_sums, const AttentionGradients& gradients) {
  HeadBackward pass(all, grad_output, log_sums, gradients);
  bool finite = true;
  for (Index number = heads.begin; number < heads.end; ++number) {
    finite &= pass.run(number);
  }
  return finite;
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(forward_heads);
HWY_EXPORT(backward_heads);

namespace {

bool all_heads(const Attention& attention, c10::function_ref<bool(Share)> pass) {
  const Index heads = attention.batch * attention.heads;
  const Index depth = attention.key_features + attention.value_features + 64;
  std::atomic<bool> finite = true;
  in_parallel(heads, heads * cost_of_product(attention.queries, attention.keys + 16, depth),
              [&](Share own) {
                if (!pass(own)) {
                  finite = false;
                }
              });
  return finite;
}

}  // namespace

bool attend(const Attention& attention, Heads<float> output, Heads<float> log_sums) {
  return all_heads(attention, [&](Share own) {
    return HWY_DYNAMIC_DISPATCH(forward_heads)(attention, own, output, log_sums);
  });
}

bool attend_backward(const Attention& attention, Heads<const float> grad_output,
                     Heads<const float> log_sums, const AttentionGradients& gradients) {
  return all_heads(attention, [&](Share own) {
    return HWY_DYNAMIC_DISPATCH(backward_heads)(attention, own, grad_output, log_sums, gradients);
  });
}

}  // namespace autotrainer::kernels
#endif
