// YUV surfaces to upright, resized, normalised RGB: what the bindings and the kernel share.
#pragma once

#include <cstdint>
#include <vector>

namespace fastdims {

constexpr int kAlignment = 16;      // bytes, of every plane and pitch
constexpr int kMaxReduction = 512;  // source columns to an output column; the filter must fit in shared memory
constexpr int kToneLevels = 4096;

enum class Type { kUint8, kFloat16, kBfloat16, kFloat32 };

// One decoded picture and its way into the output. Coordinates are the stored picture's, before it is turned.
struct Surface {
  const uint8_t* planes[3];  // Y, U, V; or Y, UV
  const float* tone;         // light[kToneLevels], gamut[3][3], boost, knee; null for an ordinary picture
  int luma_pitch, chroma_pitch;
  int height, width;
  float step_y, step_x;  // source pixels to a scaled pixel
  int top, left;         // of the part kept, in scaled pixels
  float luma_scale, luma_shift, chroma_centre, red_v, green_u, green_v, blue_u;  // samples to RGB in 0..1
  int row;                                                                      // of the output
  uint8_t chroma_shift_y, chroma_shift_x;
  bool wide;  // 16 bits to a sample
  bool interleaved, transposed, flip_y, flip_x;
};

// A contiguous [rows, 3, height, width] tensor, whose values are `scale * rgb + shift` for rgb in 0..255.
struct Target {
  void* data;
  int height, width;
  float scale[3], shift[3];
  Type type;
};

void convert_on_device(const std::vector<Surface>& surfaces, const Target& target, int device, uintptr_t stream);

// Runs the kernel's own code, a thread at a time. Far too slow to serve; it is for tests.
void convert_on_host(const std::vector<Surface>& surfaces, const Target& target);

// Null if the kernel can run on this device, else CUDA's reason.
const char* check_device(int device);

}  // namespace fastdims
