"""The CUDA kernel. Without a GPU its own code runs through the host build."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastdims.video import DecodedFrame, Evenly, cuda, decode_path, drawing, read_frames, read_many
from fastdims.video.container import Source
from fastdims.video.convert import CpuCanvas, Output
from fastdims.video.decoder import Decoder, HardwareMismatchError
from fastdims.video.index import index_frames
from fastdims.video.options import resolve_device
from fastdims.video.reader import read_decoded
from tests.video.files import FRAMES, encode, other, pictures, resolution_change, with_crop

needs_extension = pytest.mark.skipif(cuda.extension() is None, reason="the CUDA extension is not built")
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FORMATS = [
    "nv12",
    "p010le",
    "p016le",
    "nv16",
    "yuv420p",
    "yuvj420p",
    "yuv422p",
    "yuv444p",
    "yuv420p10le",
    "yuv444p12le",
]


def converted(canvas_type, frames, size, device="cpu", crop=False, dtype=torch.uint8, normalize=None):
    canvas = canvas_type(len(frames), Output(size, crop, resolve_device(device), dtype, normalize))
    for row, frame in enumerate(frames):
        canvas.draw([row], frame if isinstance(frame, DecodedFrame) else DecodedFrame(frame))
    return canvas.finish().cpu().float()


def assert_agree(frames, size, device, **options):
    """To a mean error under 2/255 in every frame."""
    errors = converted(cuda.KernelCanvas, frames, size, device, **options) - converted(
        CpuCanvas, frames, size, **options
    )
    assert errors.abs().mean((1, 2, 3)).max() < 2


def frame_of(pixel_format, height=96, width=160, **tags):
    image = np.repeat(np.repeat(next(pictures(1, height, width)), 2, 0), 2, 1)[:height, :width]
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24").reformat(format=pixel_format)
    for name, value in tags.items():
        setattr(frame, name, value)
    return frame


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.skipif(os.environ.get("FASTDIMS_SKIP_CUDA_BUILD") == "1", reason="the build was skipped")
def test_the_extension_is_built_where_nvcc_is_present():
    assert cuda.extension() is not None


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_decode_path_says_why(monkeypatch):
    monkeypatch.setattr(cuda, "extension", lambda: None)
    assert decode_path().name == "cpu"
    assert "no CUDA device" in decode_path().reason
    assert "nvcc was not found" in decode_path().reason


@needs_extension
@pytest.mark.parametrize("size", [(96, 160), (32, 64), (45, 37), (130, 200)])
def test_every_pixel_format_agrees_with_the_cpu(device, size):
    assert_agree([frame_of(name) for name in [*FORMATS, "rgb24", "gray"]], size, device)


@needs_extension
@pytest.mark.parametrize("shape", [(240, 320), (241, 320), (240, 321), (241, 321)])
@pytest.mark.parametrize("name", ["yuv420p", "yuv420p10le", "yuv422p10le"])
def test_sharp_colour_edges_agree_with_the_cpu(device, name, shape):
    with av.open("testsrc2=s=320x240", format="lavfi") as container:
        frame = next(container.decode(video=0)).reformat(*shape[::-1], name)
    for size in [shape, (224, 224)]:
        assert_agree([frame], size, device)


@needs_extension
@pytest.mark.parametrize("size", [(96, 160), (32, 64)])
def test_every_kind_of_colour_agrees_with_the_cpu(device, size):
    frames = [frame_of("yuv420p", colorspace=m, color_range=r) for m in (1, 2, 4, 5, 7, 9) for r in (1, 2)]
    frames += [
        frame_of("p010le", colorspace=9, color_primaries=9, color_trc=transfer) for transfer in (1, 16, 18)
    ]
    assert_agree(frames * 3, size, device)  # more than one launch holds


@needs_extension
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_every_orientation_agrees_with_the_cpu(tmp_path, device, degrees, mirrored):
    path = encode(
        tmp_path / "a.mp4", pictures(1), setup=lambda s: s.set_display_rotation(degrees, hflip=mirrored)
    )
    frames = read_decoded(path, [0])
    for size in [(64, 96), (96, 64), (64, 64), (24, 40), (33, 21)]:
        assert_agree(frames, size, device, crop=True)


@needs_extension
@settings(max_examples=40)
@given(
    st.integers(1, 40),
    st.integers(1, 5000),
    st.integers(1, 40),
    st.integers(10, 2500),
    st.sampled_from([0, 1]),
)
@example(9, 5000, 2, 10, 0)
@example(7, 4099, 7, 4099, 1)
def test_resizing_is_torchs_antialiased_bilinear(device, height, width, out_height, out_width, wide):
    """Noise in every plane: a wrong tap, tile edge or pitch cannot hide."""
    frame = av.VideoFrame(width, height, "yuv444p10le" if wide else "yuv444p")
    frame.colorspace, frame.color_range, peak = 1, 2, 1023 if wide else 255
    planes = torch.randint(peak + 1, (3, height, width))
    for plane, values in zip(frame.planes, planes.numpy(), strict=True):
        np.frombuffer(plane, np.uint16 if wide else np.uint8).reshape(height, -1)[:, :width] = values
    size = out_height, out_width
    resized = planes[None].double()
    for step in [(height, out_width), size]:  # one axis at a time, along the rows
        resized = F.interpolate(resized, step, mode="bilinear", antialias=True)
    y, u, v = (resized[0] - torch.tensor([0, peak + 1, peak + 1])[:, None, None] / 2) / peak
    expected = torch.stack([y + 1.5748 * v, y - 0.187324 * u - 0.468124 * v, y + 1.8556 * u]).clamp(0, 1)
    actual = converted(cuda.KernelCanvas, [frame], size, device, dtype=torch.float32)[0]
    torch.testing.assert_close(actual.double(), expected, atol=2e-3, rtol=0)  # float32 places a tap to 5e-4


@needs_extension
@pytest.mark.parametrize("size", [(5, 4101), (3, 2900), (2, 130), (5, 9000)])
def test_subsampled_planes_are_read_alike_across_tiles(device, size):
    noise = np.random.default_rng(0).integers(256, size=(5, 4101, 3), dtype=np.uint8)
    planar = av.VideoFrame.from_ndarray(noise, "rgb24").reformat(format="yuv420p")
    interleaved = av.VideoFrame(planar.width, planar.height, "nv12")
    y, u, v = (np.frombuffer(p, np.uint8).reshape(p.height, -1)[:, : p.width] for p in planar.planes)
    for plane, values in zip(interleaved.planes, (y, np.stack([u, v], -1).reshape(len(u), -1)), strict=True):
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : values.shape[1]] = values
    interleaved.colorspace, interleaved.color_range = planar.colorspace, planar.color_range
    first, second = converted(cuda.KernelCanvas, [planar, interleaved], size, device)
    assert torch.equal(first, second)
    assert first.sum((0, 1)).min() > 0  # on the host, a sample that no thread wrote comes out black


@needs_extension
@pytest.mark.parametrize("size", [(96, 160), (30, 50)])
def test_normalisation_and_output_types(device, dtype, size):
    frames = [frame_of("nv12")]
    mean, std = torch.tensor(IMAGENET)[..., None, None]
    plain = converted(cuda.KernelCanvas, frames, size, device, dtype=torch.float32)
    actual = converted(cuda.KernelCanvas, frames, size, device, dtype=dtype, normalize=IMAGENET)
    torch.testing.assert_close(actual.to(dtype), ((plain - mean) / std).to(dtype))
    assert (plain * 255 - converted(cuda.KernelCanvas, frames, size, device)).abs().max() <= 0.501


@needs_extension
def test_a_read_through_the_kernel_in_several_launches(tmp_path, monkeypatch):
    path, indices = resolution_change(tmp_path / "a.ts"), [70, 3, 3, 41, 20, 70, 9]
    expected = read_frames(path, indices, size=(32, 48)).data
    monkeypatch.setattr(drawing, "CpuCanvas", cuda.KernelCanvas)
    monkeypatch.setattr(cuda, "_BATCH_BYTES", 20_000)
    with torch.inference_mode():
        actual = read_frames(path, indices, size=(32, 48), threads=3).data
    assert (actual.float() - expected).abs().mean((1, 2, 3)).max() < 2


@needs_extension
def test_real_videos_agree_with_the_cpu(real_data, device):
    for path in sorted((real_data / "videos").iterdir()):
        with av.open(path) as container:
            frame = next(frame for index, frame in enumerate(container.decode(video=0)) if index == 15)
        for size in [(64, 128), (224, 224), (frame.height, frame.width)]:
            assert_agree([frame], size, device)


@needs_extension
def test_a_cropped_frame_agrees_with_the_cpu(tmp_path, device):
    frames = read_decoded(with_crop(tmp_path / "a.mkv", top=6, bottom=0, left=34, right=2), [3])
    for size in [(58, 60), (20, 30)]:
        assert_agree(frames, size, device)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_decode_path_names_no_nvdec_without_its_library(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(cuda, "obstacle", lambda device: None)
    monkeypatch.setattr(cuda, "nvdec_obstacle", cuda.nvdec_obstacle.__wrapped__)
    assert decode_path().name == "cpu, then CUDA kernel"
    assert "libnvcuvid" in decode_path().reason


@pytest.mark.cuda
@needs_extension
def test_a_size_that_nvdec_pads_is_read_exactly(tmp_path):
    path = encode(tmp_path / "a.webm", pictures(5, 181, 321), **other("libvpx-vp9", cpu_used=8))
    software, nvdec = (
        read_frames(path, [3], device="cuda", decoder=name).data for name in ("software", "nvdec")
    )
    assert torch.equal(nvdec, software)


@pytest.mark.cuda
@needs_extension
def test_nvdec_is_available():
    assert decode_path().name.startswith("NVDEC"), decode_path().reason


@pytest.mark.cuda
@needs_extension
@pytest.mark.parametrize("size", [None, (64, 128)])
@pytest.mark.parametrize(
    ("codec", "pixels"), [("libx264", "yuv420p"), ("libx265", "yuv420p"), ("libx265", "yuv420p10le")]
)
def test_nvdec_gives_the_frames_of_the_software_decoder(tmp_path, monkeypatch, codec, pixels, size):
    path = encode(
        tmp_path / "a.mp4", pictures(FRAMES, 180, 320), codec=codec, options={"g": "20"}, pix_fmt=pixels
    )
    indices, formats, draw = [70, 3, 3, 41, 20, 39], set(), cuda.KernelCanvas.draw
    software = read_frames(path, indices, size=size, device="cuda", decoder="software").data

    def spy(self, rows, decoded):
        formats.add(decoded.frame.format.name)
        draw(self, rows, decoded)

    monkeypatch.setattr(cuda.KernelCanvas, "draw", spy)
    hardware = read_frames(path, indices, size=size, device="cuda", decoder="nvdec").data
    assert formats == {"cuda"}
    assert (hardware.float() - software).abs().max() <= 1


@pytest.mark.cuda
@pytest.mark.parametrize("decoder", ["software", pytest.param("nvdec", marks=needs_extension)])
def test_a_side_stream_on_the_last_gpu_from_another_thread(tmp_path, decoder):
    path = encode(tmp_path / "a.mp4", pictures(FRAMES, 180, 320))
    expected = read_frames(path, Evenly(), size=(64, 128)).data
    stream = torch.cuda.Stream(torch.cuda.device_count() - 1)

    def read():
        with torch.cuda.stream(stream):
            results = read_many(
                [(path, Evenly())] * 6, size=(64, 128), device=stream.device, decoder=decoder, threads=3
            )
            return [(frames.data.device, frames.data.float().cpu()) for frames in results]

    with ThreadPoolExecutor(1) as pool:
        for device, data in pool.submit(read).result():
            assert device == stream.device
            assert (data - expected).abs().mean() < 2


@pytest.mark.cuda
def test_a_gpu_is_served_without_the_extension(plain, monkeypatch):
    monkeypatch.setattr(cuda, "obstacle", lambda device: "not built")
    data = read_frames(plain, [5], device="cuda", normalize=IMAGENET).data
    assert data.is_cuda
    torch.testing.assert_close(data.cpu(), read_frames(plain, [5], normalize=IMAGENET).data)


@pytest.mark.parametrize(("size", "exact"), [((64, 96), True), ((66, 98), False)])
def test_a_surface_of_another_size_than_the_picture_is_left_to_software(plain, monkeypatch, size, exact):
    class Surface:
        sw_format, (height, width), colorspace, color_trc, pts = "nv12", size, 1, 1, 0

    with Decoder(index_frames(Source.of(plain, None)).packets) as decoder:
        monkeypatch.setattr(Decoder, "_orientation", lambda self, frame: None)
        with nullcontext() if exact else pytest.raises(HardwareMismatchError):
            decoder.describe(Surface())
