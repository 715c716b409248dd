// Reduces and maps the channels of images, whether they lie innermost or in planes.
//
// Moments are taken of small pieces in two passes, and then merged by the formula of Chan, Golub
// and LeVeque. That reads memory once. Each piece is summed with its first value taken off, so a
// large mean costs few digits, and a constant channel has no variance.

#include "kernels/vector/channels.h"

#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/channels.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

constexpr Index kBand = 8;
constexpr Index kPiece = 2048;

struct Moments {
  double count = 0;
  double mean = 0;
  double squares = 0;

  void add(const Moments& other) {
    const double share = other.count / (count + other.count);
    const double gap = other.mean - mean;
    squares += other.squares + (gap * gap * count * share);
    mean += gap * share;
    count += other.count;
  }
};

Moments moments_of_piece(const float* values, Index count) {
  auto sum = zeros();
  for_each_vector(count, [&](Index i, auto lanes) VECTOR_LAMBDA {
    sum += lanes.or_else(lanes.load(values + i) - all(values[0]), zeros());
  });
  const float mean = values[0] + (sum_of(sum) / static_cast<float>(count));
  auto squares = zeros();
  for_each_vector(count, [&](Index i, auto lanes) VECTOR_LAMBDA {
    const auto gap = lanes.or_else(lanes.load(values + i) - all(mean), zeros());
    squares = hn::MulAdd(gap, gap, squares);
  });
  return {.count = static_cast<double>(count), .mean = mean, .squares = sum_of(squares)};
}

/// Merges `kRows` pixels into the moments of the `before` pixels that came before them.
template <Index kRows>
HWY_INLINE void add_band(const float* pixels, Index channels, Index before, float* means,
                         float* squares) {
  const float share = kRows / static_cast<float>(before + kRows);
  const auto weight = all(static_cast<float>(before) * share);
  for_each_vector(channels, [&](Index i, auto lanes) VECTOR_LAMBDA {
    // The mean so far is taken off first, so that the band's own sum rounds little.
    const auto mean = lanes.load(means + i);
    Vectors<kRows> gaps;
    auto sum = zeros();
    unrolled<kRows>([&](auto row) VECTOR_LAMBDA {
      gaps[row] = lanes.load(pixels + (row * channels) + i) - mean;
      sum += gaps[row];
    });
    const auto gap = sum * all(1.0F / kRows);
    auto own = gap * gap * weight;
    unrolled<kRows>([&](auto row)
                        VECTOR_LAMBDA { own = hn::MulAdd(gaps[row] - gap, gaps[row] - gap, own); });
    lanes.store(lanes.load(squares + i) + own, squares + i);
    lanes.store(hn::MulAdd(gap, all(share), mean), means + i);
  });
}

void add_pixels(const float* pixels, Index count, std::vector<Moments>& moments) {
  const Index channels = std::ssize(moments);
  std::vector<float> means(channels);
  std::vector<float> squares(channels);
  for (Index first = 0; first < count; first += kPiece) {
    const Index rows = std::min(kPiece, count - first);
    std::copy_n(pixels + (first * channels), channels, means.begin());
    std::ranges::fill(squares, 0);
    Index row = 0;
    for (; row + kBand <= rows; row += kBand) {
      add_band<kBand>(pixels + ((first + row) * channels), channels, row, means.data(),
                      squares.data());
    }
    for (; row < rows; ++row) {
      add_band<1>(pixels + ((first + row) * channels), channels, row, means.data(), squares.data());
    }
    for (Index i = 0; i < channels; ++i) {
      moments[i].add({.count = static_cast<double>(rows), .mean = means[i], .squares = squares[i]});
    }
  }
}

/// Calls `visit(channel, offset, count)` for each piece of each plane.
template <typename Visit>
HWY_INLINE void for_each_piece(const Channels& channels, Share images, Visit visit) {
  for (Index image = images.begin; image < images.end; ++image) {
    for (Index channel = 0; channel < channels.count; ++channel) {
      const Index plane = (image * channels.image_stride) + (channel * channels.pixels);
      for (Index first = 0; first < channels.pixels; first += kPiece) {
        visit(channel, plane + first, std::min(kPiece, channels.pixels - first));
      }
    }
  }
}

/// Returns the number of things that threads can share: pixels, or images if those are planes.
Index units_of(const Channels& channels) {
  return channels.images * (channels.are_innermost ? channels.pixels : 1);
}

Index threads_for(const Channels& channels) {
  return parts_for(units_of(channels), channels.images * channels.count * channels.pixels);
}

struct GradientSums {
  double plain = 0;
  double products = 0;
};

void add_pixel_gradients(const float* grad, const float* input, const float* means, Index count,
                         std::vector<GradientSums>& totals) {
  const Index channels = std::ssize(totals);
  std::vector<float> sums(2 * channels);
  float* plain = sums.data();
  float* products = plain + channels;
  for (Index first = 0; first < count; first += kBand) {
    const Index last = std::min(count, first + kBand);
    for_each_vector(channels, [&](Index i, auto lanes) VECTOR_LAMBDA {
      const auto mean = lanes.load(means + i);
      auto own = copies_of<2>(zeros());
      for (Index at = (first * channels) + i; at < last * channels; at += channels) {
        const auto each = lanes.load(grad + at);
        own = {own[0] + each, hn::MulAdd(each, lanes.load(input + at) - mean, own[1])};
      }
      lanes.store(lanes.load(plain + i) + own[0], plain + i);
      lanes.store(lanes.load(products + i) + own[1], products + i);
    });
    if (last % kPiece == 0 || last == count) {
      for (Index i = 0; i < channels; ++i) {
        totals[i].plain += std::exchange(plain[i], 0);
        totals[i].products += std::exchange(products[i], 0);
      }
    }
  }
}

template <bool kHasGrad>
void map_share(const Channels& channels, Share own, const ChannelMap map, const float* input,
               const float* grad, float* output) {
  // `numbers` loads the vector of an array of the map that goes with these values.
  const auto map_vector = [&](Index at, auto lanes, auto numbers) VECTOR_LAMBDA {
    const auto centred = lanes.load(input + at) - numbers(map.means);
    auto result = hn::MulAdd(centred, numbers(map.scales), numbers(map.shifts));
    if constexpr (kHasGrad) {
      result = hn::MulAdd(lanes.load(grad + at), numbers(map.grad_scales), result);
    }
    lanes.store(result, output + at);
  };
  if (const Index count = channels.count; channels.are_innermost) {
    for (Index pixel = own.begin; pixel < own.end; ++pixel) {
      for_each_vector(count, [&](Index i, auto lanes) VECTOR_LAMBDA {
        map_vector((pixel * count) + i, lanes,
                   [&](const float* numbers) VECTOR_LAMBDA { return lanes.load(numbers + i); });
      });
    }
    return;
  }
  for_each_piece(channels, own, [&](Index channel, Index offset, Index count) VECTOR_LAMBDA {
    for_each_vector(count, [&](Index i, auto lanes) VECTOR_LAMBDA {
      map_vector(offset + i, lanes,
                 [&](const float* numbers) VECTOR_LAMBDA { return all(numbers[channel]); });
    });
  });
}

}  // namespace

void find_moments(const Channels& channels, const float* input, float* means, float* squares) {
  std::vector parts(threads_for(channels), std::vector<Moments>(channels.count));
  in_parts(std::ssize(parts), units_of(channels), [&](Share own) HWY_ATTR {
    auto& moments = parts[own.part];
    if (channels.are_innermost) {
      add_pixels(input + (own.begin * channels.count), own.size(), moments);
      return;
    }
    for_each_piece(channels, own, [&](Index channel, Index offset, Index count) VECTOR_LAMBDA {
      moments[channel].add(moments_of_piece(input + offset, count));
    });
  });
  for (Index i = 0; i < channels.count; ++i) {
    for (std::size_t part = 1; part < parts.size(); ++part) {
      parts[0][i].add(parts[part][i]);
    }
    means[i] = static_cast<float>(parts[0][i].mean);
    squares[i] = static_cast<float>(parts[0][i].squares);
  }
}

void find_gradient_sums(const Channels& channels, const float* grad, const float* input,
                        const float* means, float* sums, float* products) {
  std::vector parts(threads_for(channels), std::vector<GradientSums>(channels.count));
  in_parts(std::ssize(parts), units_of(channels), [&](Share own) HWY_ATTR {
    auto& totals = parts[own.part];
    if (const Index first = own.begin * channels.count; channels.are_innermost) {
      add_pixel_gradients(grad + first, input + first, means, own.size(), totals);
      return;
    }
    for_each_piece(channels, own, [&](Index channel, Index offset, Index count) VECTOR_LAMBDA {
      auto piece = copies_of<2>(zeros());
      for_each_vector(count, [&](Index i, auto lanes) VECTOR_LAMBDA {
        const auto each = lanes.load(grad + offset + i);
        const auto centred = lanes.load(input + offset + i) - all(means[channel]);
        piece = {piece[0] + each, hn::MulAdd(each, lanes.or_else(centred, zeros()), piece[1])};
      });
      totals[channel].plain += sum_of(piece[0]);
      totals[channel].products += sum_of(piece[1]);
    });
  });
  for (Index i = 0; i < channels.count; ++i) {
    GradientSums total;
    for (const auto& part : parts) {
      total = {.plain = total.plain + part[i].plain, .products = total.products + part[i].products};
    }
    sums[i] = static_cast<float>(total.plain);
    products[i] = static_cast<float>(total.products);
  }
}

void map_any(const Channels& channels, const ChannelMap& map, const float* input, const float* grad,
             float* output) {
  in_parts(threads_for(channels), units_of(channels), [&](Share own) {
    // The pass before has left the end of the images in the cache, and the next begins in front.
    const Index units =
        channels.are_innermost ? divide_up(32 * kPiece, channels.count) : own.size();
    for (Index end = own.end; end > own.begin; end -= units) {
      const Share part{.begin = std::max(own.begin, end - units), .end = end};
      (grad != nullptr ? map_share<true> : map_share<false>)(channels, part, map, input, grad,
                                                             output);
    }
  });
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(find_moments);
HWY_EXPORT(find_gradient_sums);
HWY_EXPORT(map_any);

void moments_of(const Channels& channels, const float* input, float* means, float* squares) {
  HWY_DYNAMIC_DISPATCH(find_moments)(channels, input, means, squares);
}

void gradient_sums_of(const Channels& channels, const float* grad, const float* input,
                      const float* means, float* sums, float* products) {
  HWY_DYNAMIC_DISPATCH(find_gradient_sums)(channels, grad, input, means, sums, products);
}

void map_channels(const Channels& channels, const ChannelMap& map, const float* input,
                  const float* grad, float* output) {
  HWY_DYNAMIC_DISPATCH(map_any)(channels, map, input, grad, output);
}

}  // namespace autotrainer::kernels
#endif
