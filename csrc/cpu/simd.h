// Vectors of floats. This is the only file that knows the instruction set, which the compiler's flags choose.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FASTDIMS_INLINE inline __attribute__((always_inline))

namespace fastdims {

using Index = std::int64_t;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVector __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

constexpr Index divide_up(Index count, Index size) { return (count + size - 1) / size; }
constexpr Index round_up(Index count, Index size) { return divide_up(count, size) * size; }

FASTDIMS_INLINE Vector splat(float value) { return value - Vector{}; }
FASTDIMS_INLINE Vector load(const float* from) { return *reinterpret_cast<const UnalignedVector*>(from); }
FASTDIMS_INLINE void store(float* to, Vector value) { *reinterpret_cast<UnalignedVector*>(to) = value; }

// load_first and store_first touch the first `count` lanes, and the others load as 0.
// maximum and minimum return `b` if either is NaN. any_above is false for NaN.
#if defined(__AVX512F__)

FASTDIMS_INLINE Vector load_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}
FASTDIMS_INLINE void store_first(float* to, Vector value, int count) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
}
FASTDIMS_INLINE Vector maximum(Vector a, Vector b) { return _mm512_maskz_max_ps(0xffff, a, b); }
FASTDIMS_INLINE Vector minimum(Vector a, Vector b) { return _mm512_maskz_min_ps(0xffff, a, b); }
FASTDIMS_INLINE Vector square_root(Vector a) { return _mm512_maskz_sqrt_ps(0xffff, a); }
FASTDIMS_INLINE bool any_above(Vector a, Vector b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

#elif defined(__AVX2__)

FASTDIMS_INLINE __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
FASTDIMS_INLINE Vector load_first(const float* from, int count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}
FASTDIMS_INLINE void store_first(float* to, Vector value, int count) {
  _mm256_maskstore_ps(to, first_lanes(count), value);
}
FASTDIMS_INLINE Vector maximum(Vector a, Vector b) { return _mm256_max_ps(a, b); }
FASTDIMS_INLINE Vector minimum(Vector a, Vector b) { return _mm256_min_ps(a, b); }
FASTDIMS_INLINE Vector square_root(Vector a) { return _mm256_sqrt_ps(a); }
FASTDIMS_INLINE bool any_above(Vector a, Vector b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
}

#else

FASTDIMS_INLINE Vector load_first(const float* from, int count) {
  return Vector{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 3 ? from[3] : 0};
}
FASTDIMS_INLINE void store_first(float* to, Vector value, int count) {
  for (int lane = 0; lane < kLanes; ++lane)
    if (lane < count) to[lane] = value[lane];
}
FASTDIMS_INLINE Vector maximum(Vector a, Vector b) { return a > b ? a : b; }
FASTDIMS_INLINE Vector minimum(Vector a, Vector b) { return a < b ? a : b; }
#if defined(__aarch64__)
FASTDIMS_INLINE Vector square_root(Vector a) { return vsqrtq_f32(a); }
FASTDIMS_INLINE bool any_above(Vector a, Vector b) { return vmaxvq_u32(vcgtq_f32(a, b)); }
#else  // SSE2, for the tests: a sanitizer sees each lane of its partial loads
FASTDIMS_INLINE Vector square_root(Vector a) { return _mm_sqrt_ps(a); }
FASTDIMS_INLINE bool any_above(Vector a, Vector b) { return _mm_movemask_ps(_mm_cmpgt_ps(a, b)); }
#endif

#endif

// Stores to an aligned address without first reading it into the cache. Call finish_streaming after the last.
FASTDIMS_INLINE void stream(float* to, Vector value) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, value);
#elif defined(__AVX2__)
  _mm256_stream_ps(to, value);
#else
  store(to, value);
#endif
}

FASTDIMS_INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// Tells the core that this thread is only waiting.
FASTDIMS_INLINE void relax() {
#if defined(__x86_64__)
  _mm_pause();
#else
  asm volatile("isb");
#endif
}

// While it lives, this thread takes numbers under 1e-38 as zero. Intel's cores are a hundred times slower
// on them, and a softmax is full of them. Arm's are not.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

// ---- Loops over arrays of any length

struct WholeVector {
  Index offset;
  FASTDIMS_INLINE Vector load(const float* array) const { return fastdims::load(array + offset); }
  FASTDIMS_INLINE void store(float* array, Vector value) const { fastdims::store(array + offset, value); }
  FASTDIMS_INLINE void add(float* array, Vector value) const { store(array, load(array) + value); }
};

struct PartVector {
  Index offset;
  int count;
  FASTDIMS_INLINE Vector load(const float* array) const { return load_first(array + offset, count); }
  FASTDIMS_INLINE void store(float* array, Vector value) const { store_first(array + offset, value, count); }
  FASTDIMS_INLINE void add(float* array, Vector value) const { store(array, load(array) + value); }
};

// Calls body(lanes) for each vector of `length` floats. Lanes past the end load as 0 and are not stored.
template <class Body>
FASTDIMS_INLINE void for_each_vector(Index length, Body body) {
  Index offset = 0;
  for (; offset + kLanes <= length; offset += kLanes) body(WholeVector{offset});
  if (offset < length) body(PartVector{offset, int(length - offset)});
}

// ---- Moves between lanes

template <auto source_lane, int... lane>
FASTDIMS_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, source_lane(lane)...);
#else
  return __builtin_shuffle(a, b, Bits{std::uint32_t(source_lane(lane))...});
#endif
}

// Lane i of the result is lane source_lane(i) of `a` followed by `b`.
template <auto source_lane>
FASTDIMS_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<source_lane>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int run>
constexpr int even_runs(int lane) {
  return lane & run ? kLanes + lane - run : lane;
}
template <int run>
constexpr int odd_runs(int lane) {
  return lane & run ? kLanes + lane : lane + run;
}

template <int run = kLanes / 2>
FASTDIMS_INLINE void transpose(Vector (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & run) continue;
    Vector upper = rows[row], lower = rows[row | run];
    rows[row] = shuffle<even_runs<run>>(upper, lower);
    rows[row | run] = shuffle<odd_runs<run>>(upper, lower);
  }
  if constexpr (run > 1) transpose<run / 2>(rows);
}

// Lane i of the result is the sum of rows[i]. It overwrites `rows`.
template <int run = kLanes / 2>
FASTDIMS_INLINE Vector sum_each(Vector (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < run; ++row) {
    Vector upper = rows[row], lower = rows[row + run];
    rows[row] = shuffle<even_runs<run>>(upper, lower) + shuffle<odd_runs<run>>(upper, lower);
  }
  if constexpr (run > 1) return sum_each<run / 2>(rows);
  return rows[0];
}

template <int run = kLanes / 2>
FASTDIMS_INLINE float sum_lanes(Vector value) {
  value += shuffle<odd_runs<run>>(value, value);
  if constexpr (run > 1) return sum_lanes<run / 2>(value);
  return value[0];
}

FASTDIMS_INLINE float dot(const float* a, const float* b, Index length) {
  Vector sums{};
  for_each_vector(length, [&](auto lanes) { sums += lanes.load(a) * lanes.load(b); });
  return sum_lanes(sums);
}

FASTDIMS_INLINE float sum(const float* array, Index length) {
  Vector sums{};
  for_each_vector(length, [&](auto lanes) { sums += lanes.load(array); });
  return sum_lanes(sums);
}

// to = scale * from
FASTDIMS_INLINE void copy_scaled(float* to, const float* from, float scale, Index length) {
  for_each_vector(length, [&](auto lanes) { lanes.store(to, scale * lanes.load(from)); });
}

// to += scale * from
FASTDIMS_INLINE void add_scaled(float* to, const float* from, float scale, Index length) {
  for_each_vector(length, [&](auto lanes) { lanes.add(to, scale * lanes.load(from)); });
}

}  // namespace fastdims
