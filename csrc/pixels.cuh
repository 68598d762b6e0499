// The maths of one pixel, compiled for both the GPU and the host.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "convert.h"

#define FASTDIMS_INLINE __host__ __device__ __forceinline__

namespace fastdims {

// Values that move in as few wide loads or stores as can hold them.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

FASTDIMS_INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
FASTDIMS_INLINE int lesser(int a, int b) { return a < b ? a : b; }
FASTDIMS_INLINE float saturate(float x) { return fminf(fmaxf(x, 0.f), 1.f); }

// Byte i of the result is byte `nibble i of the selector` of the eight in (low, high). One instruction on a GPU.
FASTDIMS_INLINE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, selector);
#else
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= uint32_t(uint8_t(bytes >> 8 * (selector >> 4 * i & 7))) << 8 * i;
  return result;
#endif
}

// Samples `first` to `first + N` of a line; `first` is a multiple of N.
template <typename Sample, int N>
FASTDIMS_INLINE Pack<float, N> load(const uint8_t* line, int first) {
  constexpr int kPerWord = 4 / sizeof(Sample);
  const auto words = *reinterpret_cast<const Pack<uint32_t, N / kPerWord>*>(line + first * sizeof(Sample));
  Pack<float, N> samples;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    // The sample becomes the low bits of the float 2^23: a GPU converts integers at a fraction of this speed.
    const uint32_t selector = kPerWord == 4 ? 0x7440 + i % 4 : 0x7410 + 0x22 * (i % 2);
    const uint32_t bits = permute_bytes(words.at[i / kPerWord], 0x4B000000, selector);
    memcpy(&samples.at[i], &bits, sizeof bits);
    samples.at[i] -= 8388608.f;
  }
  return samples;
}

// A triangle over samples [first, stop): bilinear when enlarging, and as wide as the step when shrinking.
struct Filter {
  int first, stop;
  float centre, slope;

  FASTDIMS_INLINE Filter(float centre, float step, int size) : centre(centre) {
    const float reach = fmaxf(step, 1.f);
    first = int(fmaxf(centre - reach + 0.5f, 0.f));
    stop = lesser(int(centre + reach + 0.5f), size);
    slope = 1.f / reach;
  }

  // Of the sample whose middle is at `position`. Divide by the sum.
  FASTDIMS_INLINE float weight(float position) const { return saturate(1.f - fabsf(position - centre) * slope); }
};

// As `ToneMap.apply` in fastdims/video/color.py, which makes the tables.
FASTDIMS_INLINE float3 tone_map(const float* tables, float3 rgb) {
  const float *gamut = tables + kToneLevels, boost = gamut[9], knee = gamut[10];
  const auto linear = [=](float signal) { return tables[int(signal * (kToneLevels - 1) + 0.5f)]; };
  const float3 wide = {linear(rgb.x), linear(rgb.y), linear(rgb.z)};
  const auto mix = [=](const float* row) { return fmaxf(row[0] * wide.x + row[1] * wide.y + row[2] * wide.z, 1e-9f); };
  const float r = mix(gamut), g = mix(gamut + 3), b = mix(gamut + 6), brightest = fmaxf(r, fmaxf(g, b));
  const float peak = brightest * powf(0.2126f * r + 0.7152f * g + 0.0722f * b, boost);
  const float room = 1 - knee, over = fmaxf(peak - knee, 1e-9f);
  const float gain = (fminf(peak, knee) + room * over / (room + over)) / brightest;
  return {powf(r * gain, 1 / 2.4f), powf(g * gain, 1 / 2.4f), powf(b * gain, 1 / 2.4f)};
}

FASTDIMS_INLINE float3 to_rgb(const Surface& s, float y, float u, float v) {
  y = y * s.luma_scale + s.luma_shift;
  u -= s.chroma_centre;
  v -= s.chroma_centre;
  return {saturate(y + s.red_v * v), saturate(y + s.green_u * u + s.green_v * v), saturate(y + s.blue_u * u)};
}

template <typename Out>
FASTDIMS_INLINE Out to_output(const Target& t, int channel, float value) {
  if constexpr (std::is_same_v<Out, uint8_t>) {
    return Out(value * 255.f + 0.5f);
  } else {
    return Out(value * (255.f * t.scale[channel]) + t.shift[channel]);
  }
}

// The red value of the output pixel that shows pixel (y, x) of the part kept.
template <typename Out>
FASTDIMS_INLINE Out* destination(const Surface& s, const Target& t, int y, int x) {
  const int down = s.transposed ? x : y, across = s.transposed ? y : x;
  const int64_t line = int64_t(s.row) * 3 * t.height + (s.flip_y ? t.height - 1 - down : down);
  return static_cast<Out*>(t.data) + line * t.width + (s.flip_x ? t.width - 1 - across : across);
}

template <typename Out>
FASTDIMS_INLINE void store(const Surface& s, const Target& t, int y, int x, float3 rgb) {
  Out* red = destination<Out>(s, t, y, x);
  const int plane = t.height * t.width;
  red[0] = to_output<Out>(t, 0, rgb.x);
  red[plane] = to_output<Out>(t, 1, rgb.y);
  red[2 * plane] = to_output<Out>(t, 2, rgb.z);
}

}  // namespace fastdims
