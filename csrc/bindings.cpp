// The module fastdims.video._frames. It takes addresses and a stream, not tensors, so one build serves every torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "convert.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace fastdims {
namespace {

using Size = std::array<int, 2>;          // height, width
using Plane = std::pair<uintptr_t, int>;  // address, pitch

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Surface make_surface(const std::vector<Plane>& planes, Size size, Size chroma_shift, bool interleaved, int bits,
                     int padding, bool full_range, std::array<float, 2> luma_weights, uintptr_t tone_tables,
                     Size scaled, Size corner, bool transposed, bool flip_y, bool flip_x) {
  require(planes.size() == (interleaved ? 2u : 3u), "a surface has three planes, or two if interleaved");
  require(bits >= 8 && padding >= 0 && bits + padding <= 16, "samples have 8 to 16 bits");
  require(!((chroma_shift[0] | chroma_shift[1]) & ~1) && (chroma_shift[1] || !interleaved), "unknown subsampling");
  require(size[0] > 0 && size[1] > 0 && scaled[0] > 0 && scaled[1] > 0, "sizes must be positive");
  require(corner[0] >= 0 && corner[1] >= 0, "the corner must lie in the picture");
  require(size[1] <= int64_t(scaled[1]) * kMaxReduction, "the picture shrinks too much");

  Surface s = {};
  s.wide = bits > 8;
  const int chroma_samples = ((size[1] + chroma_shift[1]) >> chroma_shift[1]) * (interleaved ? 2 : 1);
  for (size_t i = 0; i < planes.size(); ++i) {
    const auto [address, pitch] = planes[i];
    require(address && address % kAlignment == 0 && pitch % kAlignment == 0, "planes must be aligned to 16 bytes");
    require(pitch >= (i ? chroma_samples : size[1]) << s.wide, "a pitch is shorter than its line");
    s.planes[i] = reinterpret_cast<const uint8_t*>(address);
  }
  require(planes[1].second == planes.back().second, "U and V must have the same pitch");
  s.luma_pitch = planes[0].second, s.chroma_pitch = planes[1].second;
  s.tone = reinterpret_cast<const float*>(tone_tables);
  s.height = size[0], s.width = size[1];
  s.step_y = float(size[0]) / scaled[0], s.step_x = float(size[1]) / scaled[1];
  s.top = corner[0], s.left = corner[1];
  s.chroma_shift_y = chroma_shift[0], s.chroma_shift_x = chroma_shift[1];
  s.interleaved = interleaved, s.transposed = transposed, s.flip_y = flip_y, s.flip_x = flip_x;

  // H.273, 8.3. `unit` is one 8-bit level as stored.
  const float unit = 1 << (bits + padding - 8), peak = ((1 << bits) - 1) << padding;
  const float chroma_scale = 1 / (full_range ? peak : 224 * unit);
  const auto [red, blue] = luma_weights;
  s.luma_scale = 1 / (full_range ? peak : 219 * unit);
  s.luma_shift = full_range ? 0 : -16.f / 219;
  s.chroma_centre = 128 * unit;
  s.red_v = 2 * (1 - red) * chroma_scale;
  s.blue_u = 2 * (1 - blue) * chroma_scale;
  s.green_u = -s.blue_u * blue / (1 - red - blue);
  s.green_v = -s.red_v * red / (1 - red - blue);
  return s;
}

void convert(std::vector<Surface> surfaces, const std::vector<int>& rows, uintptr_t output, Size size,
             const std::string& dtype, std::array<float, 3> scale, std::array<float, 3> shift, int device,
             uintptr_t stream) {
  static const std::map<std::string, Type> types = {
      {"uint8", Type::kUint8}, {"float16", Type::kFloat16}, {"bfloat16", Type::kBfloat16}, {"float32", Type::kFloat32}};
  require(types.count(dtype), "dtype must be uint8, float16, bfloat16 or float32");
  require(rows.size() == surfaces.size(), "each surface needs a row");
  require(output && output % kAlignment == 0, "the output must be aligned to 16 bytes");
  for (size_t i = 0; i < rows.size(); ++i) {
    Surface& s = surfaces[i];
    s.row = rows[i];
    const bool inside = (s.top + size[s.transposed] - 0.5f) * s.step_y < s.height &&
                        (s.left + size[!s.transposed] - 0.5f) * s.step_x < s.width;
    require(inside && s.row >= 0 && size[0] > 0 && size[1] > 0, "the output must lie in the scaled picture");
  }
  const Target target = {reinterpret_cast<void*>(output), size[0],        size[1], {scale[0], scale[1], scale[2]},
                         {shift[0], shift[1], shift[2]},  types.at(dtype)};
  if (device < 0) {
    convert_on_host(surfaces, target);
  } else {
    convert_on_device(surfaces, target, device, stream);
  }
}

}  // namespace
}  // namespace fastdims

PYBIND11_MODULE(_frames, module) {
  using namespace fastdims;
  module.attr("MAX_REDUCTION") = kMaxReduction;
  py::class_<Surface>(module, "Surface")
      .def(py::init(&make_surface), py::kw_only(), "planes"_a, "size"_a, "chroma_shift"_a, "interleaved"_a, "bits"_a,
           "padding"_a, "full_range"_a, "luma_weights"_a, "tone_tables"_a, "scaled"_a, "corner"_a, "transposed"_a,
           "flip_y"_a, "flip_x"_a);
  module.def("convert", &convert, py::kw_only(), "surfaces"_a, "rows"_a, "output"_a, "size"_a, "dtype"_a, "scale"_a,
             "shift"_a, "device"_a, "stream"_a, py::call_guard<py::gil_scoped_release>(),
             "Write each surface to its row of the output, on `device`, which it leaves current; -1 is the host.");
  module.def("check_device", &check_device, "device"_a, "None if the kernel can run on this device, else why not.");
}
