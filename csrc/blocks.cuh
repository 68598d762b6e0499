// The work of one thread block, compiled for both the GPU and the host.
//
// At an SDR picture's own size each thread converts eight neighbouring pixels. Otherwise a block makes one tile of one
// output line: it filters the source lines down into shared memory with wide, coalesced loads, then filters across.
// Resizing comes before the colour matrix, so that is paid for output pixels only.
#pragma once

#include "pixels.cuh"

namespace fastdims {

constexpr int kThreads = 256;
constexpr int kGroup = 8;    // samples that a thread loads at once
constexpr int kSpan = 2048;  // source columns that a tile may cover
static_assert(2 * kMaxReduction + 2 * kGroup + 2 < kSpan);

using Group = Pack<float, kGroup>;

struct alignas(16) Lines {
  float luma[kSpan];
  float chroma[2 * kSpan];  // U then V, or pairs of them
};

// How a surface's part of the output is divided among blocks.
struct Layout {
  int height, width;  // of the part kept
  bool direct;
  int columns;  // groups to a line if direct, else tiles
  int blocks;

  Layout() = default;

  Layout(const Surface& s, const Target& t)
      : height(s.transposed ? t.width : t.height),
        width(s.transposed ? t.height : t.width) {
    const bool smooth_chroma = s.tone || (s.width % 2 && (s.wide || s.height % 2));  // as on the CPU
    direct = s.step_y == 1.f && s.step_x == 1.f && s.left % kGroup == 0 && !smooth_chroma;
    const float room = kSpan - 2 * fmaxf(s.step_x, 1.f) - 2 * kGroup - 2;
    columns = divide_up(width, direct ? kGroup : int(room / fmaxf(s.step_x, 1.f)) + 1);
    blocks = direct ? divide_up(height * columns, kThreads) : height * columns;
  }
};

struct Chroma {
  Group u, v;
};

// For each of eight pixels from `column` on, the samples of a chroma line that cover it.
template <typename Sample>
FASTDIMS_INLINE Chroma load_chroma(const Surface& s, int line, int column) {
  const int offset = line * s.chroma_pitch;
  Chroma c;
  if (s.interleaved) {
    const Group pairs = load<Sample, kGroup>(s.planes[1] + offset, column);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) c.u.at[i] = pairs.at[i & ~1], c.v.at[i] = pairs.at[i | 1];
  } else if (s.chroma_shift_x) {
    const auto u = load<Sample, kGroup / 2>(s.planes[1] + offset, column / 2);
    const auto v = load<Sample, kGroup / 2>(s.planes[2] + offset, column / 2);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) c.u.at[i] = u.at[i / 2], c.v.at[i] = v.at[i / 2];
  } else {
    c = {load<Sample, kGroup>(s.planes[1] + offset, column), load<Sample, kGroup>(s.planes[2] + offset, column)};
  }
  return c;
}

// As FFmpeg does at a picture's own size: the chroma line that covers the pixels if the picture has 8 bits and an even
// height, and otherwise a blend of the two nearest.
template <typename Sample>
FASTDIMS_INLINE Chroma chroma_at(const Surface& s, int line, int column) {
  if (!s.chroma_shift_y || (sizeof(Sample) == 1 && s.height % 2 == 0)) {
    return load_chroma<Sample>(s, line >> s.chroma_shift_y, column);
  }
  const int lines = divide_up(s.height, 2);
  const float position = fmaxf((line + 0.5f) * lines / s.height - 0.5f, 0.f), share = position - int(position);
  Chroma above = load_chroma<Sample>(s, int(position), column);
  const Chroma below = load_chroma<Sample>(s, lesser(int(position) + 1, lines - 1), column);
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    above.u.at[i] += share * (below.u.at[i] - above.u.at[i]);
    above.v.at[i] += share * (below.v.at[i] - above.v.at[i]);
  }
  return above;
}

template <typename Sample, typename Out>
FASTDIMS_INLINE void convert_group(const Surface& s, const Target& t, const Layout& layout, int group) {
  const int y = group / layout.columns, x = group % layout.columns * kGroup;
  if (y >= layout.height) return;
  const Group luma = load<Sample, kGroup>(s.planes[0] + (y + s.top) * s.luma_pitch, x + s.left);
  const auto [u, v] = chroma_at<Sample>(s, y + s.top, x + s.left);
  float3 rgb[kGroup];
#pragma unroll
  for (int i = 0; i < kGroup; ++i) rgb[i] = to_rgb(s, luma.at[i], u.at[i], v.at[i]);

  if (s.transposed || s.flip_x || t.width % kGroup) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (x + i < layout.width) store<Out>(s, t, y, x + i, rgb[i]);
    }
    return;
  }
  Out* red = destination<Out>(s, t, y, x);
#pragma unroll
  for (int channel = 0; channel < 3; ++channel) {
    Pack<Out, kGroup> values;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      values.at[i] = to_output<Out>(t, channel, channel == 0 ? rgb[i].x : channel == 1 ? rgb[i].y : rgb[i].z);
    }
    *reinterpret_cast<Pack<Out, kGroup>*>(red + channel * t.height * t.width) = values;
  }
}

// Output pixels [first, stop) of line y.
struct Tile {
  const Surface& s;
  int y, first, stop;
  int luma_origin, chroma_origin;  // the source columns at which `Lines` begin

  FASTDIMS_INLINE Tile(const Surface& s, const Layout& layout, int block) : s(s), y(block / layout.columns) {
    const int length = divide_up(layout.width, layout.columns);
    first = block % layout.columns * length;
    stop = lesser(first + length, layout.width);
    luma_origin = across(first, 0).first / kGroup * kGroup;
    chroma_origin = across(first, s.chroma_shift_x).first / kGroup * kGroup;
  }

  // Subsampled chroma lies between two lines, and on the first of two columns (H.273, location 0).
  FASTDIMS_INLINE Filter down(int shift) const {
    const int size = (s.height + shift) >> shift;
    const float step = shift ? s.step_y * size / s.height : s.step_y;
    return {(y + s.top + 0.5f) * step, step, size};
  }

  FASTDIMS_INLINE Filter across(int x, int shift) const {
    const int size = (s.width + shift) >> shift;
    const float step = shift ? s.step_x * size / s.width : s.step_x;
    return {(x + s.left + 0.5f) * step + 0.25f * shift, step, size};
  }

  template <typename Sample>
  FASTDIMS_INLINE void filter_down(Lines& lines, int thread) const {
    const int pairing = s.interleaved ? 2 : 1;
    const int luma_groups = divide_up(across(stop - 1, 0).stop - luma_origin, kGroup);
    const int chroma_groups = divide_up((across(stop - 1, s.chroma_shift_x).stop - chroma_origin) * pairing, kGroup);
    for (int item = thread; item < luma_groups + chroma_groups * (3 - pairing); item += kThreads) {
      const int plane = (item >= luma_groups) + (item >= luma_groups + chroma_groups);
      const int offset = (item - (plane > 0) * luma_groups - (plane > 1) * chroma_groups) * kGroup;
      const int column = offset + (plane ? chroma_origin * pairing : luma_origin);
      const int pitch = plane ? s.chroma_pitch : s.luma_pitch;
      const Filter filter = down(plane ? s.chroma_shift_y : 0);
      const uint8_t* line = s.planes[plane] + filter.first * pitch;
      Group sums = {};
      float total = 0, position = filter.first + 0.5f;
#pragma unroll 4
      for (int tap = filter.first; tap < filter.stop; ++tap, ++position, line += pitch) {
        const Group samples = load<Sample, kGroup>(line, column);
        const float weight = filter.weight(position);
        total += weight;
#pragma unroll
        for (int i = 0; i < kGroup; ++i) sums.at[i] += weight * samples.at[i];
      }
      const float share = 1.f / total;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) sums.at[i] *= share;
      *reinterpret_cast<Group*>((plane ? lines.chroma + (plane - 1) * kSpan : lines.luma) + offset) = sums;
    }
  }

  template <typename Out>
  FASTDIMS_INLINE void filter_across(const Lines& lines, const Target& t, int thread) const {
    const int pairing = s.interleaved ? 2 : 1, to_v = s.interleaved ? 1 : kSpan;
    for (int x = first + thread; x < stop; x += kThreads) {
      const Filter luma = across(x, 0), chroma = across(x, s.chroma_shift_x);
      float value = 0, luma_total = 0, position = luma.first + 0.5f;
      for (int tap = luma.first; tap < luma.stop; ++tap, ++position) {
        const float weight = luma.weight(position);
        luma_total += weight;
        value += weight * lines.luma[tap - luma_origin];
      }
      float u = 0, v = 0, chroma_total = 0;
      position = chroma.first + 0.5f;
      for (int tap = chroma.first; tap < chroma.stop; ++tap, ++position) {
        const float weight = chroma.weight(position);
        const float* sample = lines.chroma + (tap - chroma_origin) * pairing;
        chroma_total += weight;
        u += weight * sample[0];
        v += weight * sample[to_v];
      }
      const float3 rgb = to_rgb(s, value / luma_total, u / chroma_total, v / chroma_total);
      store<Out>(s, t, y, x, s.tone ? tone_map(s.tone, rgb) : rgb);
    }
  }
};

// `each_thread(work)` runs `work(thread)` for all the block's threads, and returns when they are done.
template <typename Sample, typename Out, typename EachThread>
FASTDIMS_INLINE void convert_block(const Surface& s, const Target& t, const Layout& layout, int block, Lines& lines,
                                   EachThread each_thread) {
  if (layout.direct) {
    each_thread([&](int thread) { convert_group<Sample, Out>(s, t, layout, block * kThreads + thread); });
    return;
  }
  const Tile tile(s, layout, block);
  if (tile.first >= tile.stop) return;
  each_thread([&](int thread) { tile.filter_down<Sample>(lines, thread); });
  each_thread([&](int thread) { tile.filter_across<Out>(lines, t, thread); });
}

}  // namespace fastdims
