// The kernel, its launch, and the same blocks run on the host.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <stdexcept>
#include <string>

#include "blocks.cuh"

namespace fastdims {
namespace {

constexpr int kBatch = 30;  // surfaces to a launch: they travel as its arguments, so nothing is copied first

struct Batch {
  Surface surfaces[kBatch];
  Layout layouts[kBatch];
  Target target;
};
static_assert(sizeof(Batch) <= 4096, "the limit on a kernel's arguments");

struct EachThread {
  template <typename Work>
  FASTDIMS_INLINE void operator()(Work work) const {
#ifdef __CUDA_ARCH__
    work(threadIdx.x);
    __syncthreads();
#else
    for (int thread = 0; thread < kThreads; ++thread) work(thread);
#endif
  }
};

template <typename Out>
FASTDIMS_INLINE void run_block(const Batch& batch, int surface, int block, Lines& lines) {
  const Surface& s = batch.surfaces[surface];
  const Layout& layout = batch.layouts[surface];
  if (block >= layout.blocks) return;
  if (s.wide) {
    convert_block<uint16_t, Out>(s, batch.target, layout, block, lines, EachThread());
  } else {
    convert_block<uint8_t, Out>(s, batch.target, layout, block, lines, EachThread());
  }
}

template <typename Out>
__global__ void __launch_bounds__(kThreads, 5) convert_kernel(const __grid_constant__ Batch batch) {
  __shared__ Lines lines;
  run_block<Out>(batch, blockIdx.y, blockIdx.x, lines);
}

// Calls `launch(a value of the output's type, batch, grid)` for each batch.
template <typename Launch>
void for_each_batch(const std::vector<Surface>& surfaces, const Target& target, Launch launch) {
  for (size_t first = 0; first < surfaces.size(); first += kBatch) {
    Batch batch = {};
    batch.target = target;
    dim3 grid(1, std::min<size_t>(kBatch, surfaces.size() - first));
    for (unsigned i = 0; i < grid.y; ++i) {
      batch.surfaces[i] = surfaces[first + i];
      batch.layouts[i] = Layout(batch.surfaces[i], target);
      grid.x = std::max<unsigned>(grid.x, batch.layouts[i].blocks);
    }
    switch (target.type) {
      case Type::kUint8: launch(uint8_t(), batch, grid); break;
      case Type::kFloat16: launch(__half(), batch, grid); break;
      case Type::kBfloat16: launch(__nv_bfloat16(), batch, grid); break;
      case Type::kFloat32: launch(float(), batch, grid); break;
    }
  }
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

}  // namespace

void convert_on_device(const std::vector<Surface>& surfaces, const Target& target, int device, uintptr_t stream) {
  check(cudaSetDevice(device));
  for_each_batch(surfaces, target, [=](auto out, const Batch& batch, dim3 grid) {
    convert_kernel<decltype(out)><<<grid, kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(batch);
    check(cudaGetLastError());
  });
}

void convert_on_host(const std::vector<Surface>& surfaces, const Target& target) {
  for_each_batch(surfaces, target, [](auto out, const Batch& batch, dim3 grid) {
    Lines lines;
    for (unsigned surface = 0; surface < grid.y; ++surface) {
      for (unsigned block = 0; block < grid.x; ++block) {
        // Shared memory starts with anything in it; NaN shows a read of what no thread wrote.
        std::fill(std::begin(lines.luma), std::end(lines.luma), std::numeric_limits<float>::quiet_NaN());
        std::fill(std::begin(lines.chroma), std::end(lines.chroma), std::numeric_limits<float>::quiet_NaN());
        run_block<decltype(out)>(batch, surface, block, lines);
      }
    }
  });
}

const char* check_device(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, convert_kernel<uint8_t>);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace fastdims
