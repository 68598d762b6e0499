"""Reading frames on the CPU, beside torchcodec, decord and OpenCV. Every call opens its file anew.

With `--results FILE` the figures go to video.json beside it, which `python -m bench.video.tables` prints.
"""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import version

import numpy as np
import pytest
import torch

from bench.measure import machine, peak_memory
from bench.video import readers
from bench.video.clips import CLIPS, SECONDS, Clip, repeated
from fastdims.video import EveryNth, SegmentMiddles, probe, read_frames, read_many
from fastdims.video.index import known_indexes

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, test_video_gpu.py runs instead")

THREADS = 2
ROUNDS = 3
TOLERANCE = 5.0  # seconds: about the distance between the frames asked for
SEGMENTS = [(2, 9), (9, 15), (17, 26), (26, 31), (33, 44), (44, 50), (52, 59)]
JOBS = {
    "dims": (lambda tolerance=0: EveryNth(120, 10, tolerance), (64, 128)),
    "concepts": (lambda tolerance=0: SegmentMiddles(SEGMENTS, 3, tolerance), (224, 224)),
}


@pytest.fixture
def timed(benchmark, request, tiny):
    """`timed(case, job)` records the median wall and CPU time of a job, and returns its result."""
    contender = request.node.callspec.params["contender"]
    if contender in readers.PEERS:
        readers.require(contender)

    def run(case, job, **figures):
        cpu_times = []

        def call():
            start = time.process_time()
            result = job()
            cpu_times.append(time.process_time() - start)
            return result

        benchmark.group = case
        result = benchmark.pedantic(call, rounds=1 if tiny else ROUNDS)
        if benchmark.disabled:
            return result
        benchmark.extra_info |= {
            "seconds": benchmark.stats["median"],
            "cpu_seconds": statistics.median(cpu_times),
        }
        benchmark.extra_info |= figures
        if results := request.config.getoption("--results"):
            save(results.with_name("video.json"), case, contender, benchmark.extra_info)
        return result

    return run


def save(path, case, contender, figures):
    saved = json.loads(path.read_text()) if path.exists() else {"versions": {}, "cases": {}}
    saved["cases"].setdefault(case, {})[contender] = {
        name: float(f"{value:.3g}") for name, value in figures.items()
    }
    saved["versions"] |= {"av": version("av"), **readers.versions(contender)}
    head = {"hardware": machine(torch.device("cpu"), torch.uint8)["hardware"], "versions": saved["versions"]}
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in saved["cases"].items())
    path.write_text(f'{json.dumps(head)[:-1]}, "cases": {{\n{rows}\n}}}}\n')


@cache
def exact(path, job):
    sampler, size = JOBS[job]
    return read_frames(path, sampler(), size=size)


def assert_same_pictures(data, expected):
    """The readers resize and round differently."""
    error = float(np.abs(np.asarray(data, np.float32) - expected.data.numpy()).mean((1, 2, 3)).max())
    assert error < 6


@pytest.mark.parametrize("contender", ["fastdims", "tolerance", *readers.PEERS])
@pytest.mark.parametrize("clip", CLIPS, ids=str)
@pytest.mark.parametrize("job", JOBS)
def test_one_video(timed, clip_file, job, clip, contender):
    path, (sampler, size), case = clip_file(clip), JOBS[job], f"{job}: {clip}"
    expected = exact(path, job)
    if contender == "tolerance":
        chosen = read_frames(path, sampler(TOLERANCE), size=size)
        assert len(set(chosen.indices)) == len(expected.indices)
        drift = np.abs(np.subtract(chosen.seconds, expected.seconds)).mean()
        timed(case, lambda: readers.fastdims(path, sampler(TOLERANCE), size, THREADS), drift_seconds=drift)
        return
    read = readers.PEERS.get(contender, readers.fastdims)
    assert_same_pictures(timed(case, lambda: read(path, expected.indices, size, THREADS)), expected)


@pytest.mark.parametrize("contender", ["fastdims", *readers.PEERS])
def test_many_videos(timed, clip_file, tiny, contender):
    """The others get a video to a thread too, which is how they are fastest."""
    paths = [clip_file(clip) for clip in CLIPS[: 1 if tiny else None] if clip.height < 1080 and clip.b_frames]
    size, indices = JOBS["dims"][1], exact(paths[0], "dims").indices

    def job():
        known_indexes.cache_clear()
        if contender == "fastdims":
            return [
                f.data for f in read_many(((path, indices) for path in paths), size=size, threads=THREADS)
            ]
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda path: readers.PEERS[contender](path, indices, size, 1), paths))

    for path, data in zip(paths, timed(f"many: {len(paths)} clips", job), strict=True):
        assert_same_pictures(data, exact(path, "dims"))


@pytest.mark.parametrize("contender", ["fastdims", "torchcodec"])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_two_hours(timed, clip_file, tiny, tmp_path, suffix, contender):
    """Ten frames at full size."""
    clip = CLIPS[0] if tiny else Clip("hevc", 1080, 250)
    path = repeated(clip_file(clip), tmp_path / f"long.{suffix}", 2 if tiny else 7200 // SECONDS)
    step = probe(path).frames // 11  # a tenth would land on the same keyframe of the loop every time
    indices = list(range(step, 11 * step, step))

    def job():
        return readers.PEERS.get(contender, readers.fastdims)(path, indices, None, THREADS)

    known_indexes.cache_clear()
    try:
        timed(f"two hours: {clip} in {suffix}", job, peak_bytes=peak_memory(job, torch.device("cpu")) or 0)
    finally:
        path.unlink()
