// The vector type of one instruction set, and loops over arrays of any length. Highway includes
// this file once for each instruction set.

#if defined(AUTOTRAINER_LANES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef AUTOTRAINER_LANES_INL
#undef AUTOTRAINER_LANES_INL
#else
#define AUTOTRAINER_LANES_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/vector/parallel.h"

// A lambda that handles vectors needs the instruction set too, and must not stay a function.
#undef VECTOR_LAMBDA
#define VECTOR_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Vector = hn::Vec<FloatTag>;
inline constexpr FloatTag kFloats;
inline constexpr Index kLanes = HWY_LANES(float);

HWY_INLINE Vector all(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector zeros() { return hn::Zero(kFloats); }
HWY_INLINE float sum_of(Vector values) { return hn::GetLane(hn::SumOfLanes(kFloats, values)); }
HWY_INLINE float max_of(Vector values) { return hn::GetLane(hn::MaxOfLanes(kFloats, values)); }

/// All lanes of a vector.
struct AllLanes {
  static HWY_INLINE Vector load(const float* from) { return hn::LoadU(kFloats, from); }
  static HWY_INLINE void store(Vector values, float* to) { hn::StoreU(values, kFloats, to); }
  static HWY_INLINE Vector or_else(Vector values, Vector /*others*/) { return values; }
  static constexpr Index count() { return kLanes; }
};

/// The first lanes of a vector, at the end of an array. The other lanes load as zero.
class FirstLanes {
 public:
  HWY_INLINE explicit FirstLanes(Index count) : count_(count), mask_(hn::FirstN(kFloats, count)) {}

#if (HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2) && !HWY_IS_ASAN
  HWY_INLINE Vector load(const float* from) const { return hn::MaskedLoad(mask_, kFloats, from); }
  HWY_INLINE void store(Vector values, float* to) const {
    hn::BlendedStore(values, mask_, kFloats, to);
  }
#else  // Here a masked access would touch the memory of the other lanes too.
  HWY_INLINE Vector load(const float* from) const {
    std::array<float, kLanes> lanes{};
    std::copy_n(from, count_, lanes.data());
    return AllLanes::load(lanes.data());
  }
  HWY_INLINE void store(Vector values, float* to) const {
    std::array<float, kLanes> lanes{};
    AllLanes::store(values, lanes.data());
    std::copy_n(lanes.data(), count_, to);
  }
#endif

  /// Returns `values` in these lanes, and `others` in the rest.
  HWY_INLINE Vector or_else(Vector values, Vector others) const {
    return hn::IfThenElse(mask_, values, others);
  }
  Index count() const { return count_; }

 private:
  Index count_;
  hn::Mask<FloatTag> mask_;
};

/// Calls `visit(offset, lanes)` for each vector of an array.
template <typename Visit>
HWY_INLINE void for_each_vector(Index count, Visit visit) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    visit(i, AllLanes());
  }
  if (i < count) {
    visit(i, FirstLanes(count - i));
  }
}

template <typename Visit, Index... kIndices>
HWY_INLINE void visit_each(Visit visit, std::integer_sequence<Index, kIndices...> /*indices*/) {
  (visit(std::integral_constant<Index, kIndices>()), ...);
}

/// Calls `visit` with each constant below `kCount`, so that arrays of vectors stay in registers.
template <Index kCount, typename Visit>
HWY_INLINE void unrolled(Visit visit) {
  visit_each(visit, std::make_integer_sequence<Index, kCount>());
}

/// Some vectors. `std::array` would not do, as its constructor lacks the instruction set on Arm.
template <Index kCount>
class Vectors {
 public:
  HWY_INLINE Vectors() {}  // NOLINT(modernize-use-equals-default): a default one would lack it too.
  template <typename... Others>
  HWY_INLINE Vectors(Vector first, Others... others) : each_{first, others...} {}

  HWY_INLINE Vector& operator[](Index i) { return each_[i]; }
  HWY_INLINE const Vector& operator[](Index i) const { return each_[i]; }

 private:
  Vector each_[kCount];
};

template <Index kCount>
HWY_INLINE Vectors<kCount> copies_of(Vector values) {
  Vectors<kCount> copies;
  unrolled<kCount>([&](auto i) VECTOR_LAMBDA { copies[i] = values; });
  return copies;
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
