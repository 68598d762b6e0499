"""Reading frames onto a GPU: the kernel against the memory's limit, and whole reads beside torchcodec."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from bench.measure import Work, graphed
from bench.video import readers
from bench.video.clips import RATE, SECONDS, Clip, encoded, repeated
from fastdims.video import cuda, read_many
from fastdims.video.index import known_indexes

pytestmark = pytest.mark.skipif(cuda.extension() is None, reason="the CUDA extension is not built")

SURFACES = 60  # of 1080p: more than a GPU's cache holds
VIDEOS = 16
SIZE = 224, 224


@pytest.mark.parametrize("contender", ["fastdims", "eager"])
@pytest.mark.parametrize(
    "size", [(1080, 1920), (224, 224), (64, 128)], ids=lambda size: "to {}x{}".format(*size)
)
def test_nv12_conversion(measure, device, tiny, size, contender):
    if device.type == "cpu" and not tiny:
        pytest.skip("needs a GPU")
    count, height, width = (2, 54, 96) if tiny else (SURFACES, 1080, 1920)
    size = (size[0] // 20, size[1] // 20) if tiny else size
    surfaces = torch.randint(256, (count, height * 3 // 2, width), dtype=torch.uint8, device=device)
    output = torch.empty(count, 3, *size, dtype=torch.uint8, device=device)
    layout = cuda.pixel_format("nv12")._asdict() | {"transposed": False, "flip_y": False, "flip_x": False}
    color = {"full_range": False, "luma_weights": (0.2126, 0.0722), "tone_tables": 0}
    planes = ([(s.data_ptr(), width), (s[height:].data_ptr(), width)] for s in surfaces)
    described = [
        cuda.extension().Surface(
            planes=p, size=(height, width), scaled=size, corner=(0, 0), **layout, **color
        )
        for p in planes
    ]

    def fused():
        on_gpu = device.type == "cuda"
        place = {
            "device": device.index if on_gpu else -1,
            "stream": torch.cuda.current_stream().cuda_stream if on_gpu else 0,
        }
        target = {
            "output": output.data_ptr(),
            "size": size,
            "dtype": "uint8",
            "scale": [1] * 3,
            "shift": [0] * 3,
        }
        cuda.extension().convert(surfaces=described, rows=range(count), **target, **place)

    def eager():
        luma = surfaces[:, None, :height].float()
        chroma = surfaces[:, height:].unflatten(2, (-1, 2)).permute(0, 3, 1, 2).float()
        y, uv = (F.interpolate(plane, size, mode="bilinear", antialias=True) for plane in (luma, chroma))
        y, (u, v) = (y[:, 0] - 16) * 1.1644, (uv - 128).unbind(1)
        return (
            torch.stack([y + 1.7927 * v, y - 0.2132 * u - 0.5329 * v, y + 2.1124 * u], 1)
            .clamp_(0, 255)
            .byte()
        )

    measure(graphed(fused) if contender == "fastdims" else eager, Work(0, surfaces.nbytes + output.nbytes))


@pytest.fixture(scope="module")
def videos(tmp_path_factory, tiny):
    """Links to one clip: as far as a reader knows, different files."""
    folder = tmp_path_factory.mktemp("clips")
    short = encoded(Clip("h264", 36 if tiny else 1080, 250), None, folder, seconds=2 if tiny else 10)
    path = repeated(short, folder / "long.mp4", SECONDS // (2 if tiny else 10))
    paths = [folder / f"{number}.mp4" for number in range(2 if tiny else VIDEOS)]
    for link in paths:
        link.hardlink_to(path)
    return paths


@pytest.mark.cuda
@pytest.mark.parametrize("contender", ["fastdims", "software", "nvdec", "torchcodec", "torchcodec_cpu"])
def test_videos_to_the_gpu(measure, videos, device, contender):
    """Ten frames from each of 16 clips. `fastdims` chooses between `software` and `nvdec`."""
    indices, threads = list(range(0, 48 * RATE, 120)), min(len(os.sched_getaffinity(0)), VIDEOS)

    def ours():
        known_indexes.cache_clear()
        options = {
            "size": SIZE,
            "device": device,
            "decoder": "auto" if contender == "fastdims" else contender,
        }
        return [
            frames.data
            for frames in read_many(((path, indices) for path in videos), threads=threads, **options)
        ]

    def by_torchcodec(path):
        if contender == "torchcodec_cpu":
            return readers.torchcodec(path, indices, SIZE, 1).to(device)
        from torchcodec.decoders import VideoDecoder

        frames = VideoDecoder(path, device=device, seek_mode="approximate").get_frames_at(indices).data
        return F.interpolate(frames.half(), SIZE, mode="bilinear", antialias=True).byte()

    def theirs():
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(by_torchcodec, videos))

    if contender.startswith("torchcodec"):
        readers.require("torchcodec")
    measure(theirs if contender.startswith("torchcodec") else ours)
