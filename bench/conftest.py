import json
from dataclasses import replace

import pytest
import torch

from bench import measure as measuring
from bench.workloads import WORKLOADS
from fastdims.memory import tune_memory
from fastdims.runtime.device import fastest_dtype

tune_memory()  # for every contender alike

SECONDS_A_CASE = 1.5
WARM_UP_SECONDS = 0.5


def pytest_runtest_setup(item):
    contender = getattr(item, "callspec", None) and item.callspec.params.get("contender")
    if not torch.cuda.is_available():
        if item.get_closest_marker("cuda") or contender == "graphed":
            pytest.skip("needs a GPU")
        if contender == "compiled" and not item.config.getoption("--compiled"):
            pytest.skip("on the CPU, needs --compiled")


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(scope="session")
def dtype(device):
    return fastest_dtype(device, large=False)


@pytest.fixture(scope="session")
def tiny(request):
    return request.config.getoption("--tiny")


def pytest_generate_tests(metafunc):
    """A benchmark that names no workloads takes the three standard ones."""
    named = any(mark.args[0] == "workload" for mark in metafunc.definition.iter_markers("parametrize"))
    if "workload" in metafunc.fixturenames and not named:
        metafunc.parametrize("workload", WORKLOADS, indirect=True)


@pytest.fixture
def workload(request, tiny):
    full = WORKLOADS.get(request.param, request.param)
    if not tiny:
        return full
    if full.source > 160 or full.config.vocab_size > 50_000 or full.rows == 48:
        pytest.skip("differs only in size")
    config = replace(full.config, vocab_size=200, embedding_size=16, hidden_size=16, frame_feature_size=8)
    return replace(full, rows=2, source=8, target=4, config=config)


@pytest.fixture(scope="session")
def ceilings(device, dtype):
    return measuring.ceilings(device, dtype)


@pytest.fixture
def measure(benchmark, request, device, dtype, tiny, ceilings):
    """`measure(job, work)` times a job. A test's `contender` parameter says who does it.

    The contenders are fastdims, graphed (our op as a CUDA graph), eager and compiled (the strong baseline),
    textbook (the model straight from the paper), and other libraries by name.
    """
    contender = request.node.callspec.params["contender"]
    shape = " ".join(part for part in request.node.callspec.id.split("-") if part != contender)
    benchmark.group = case = (
        f"{request.node.originalname.removeprefix('test_').replace('_', ' ')}: {shape}".strip(": ")
    )

    def run(job, work=None):
        # A graph allocates while it is captured; on the CPU a first call also loads libraries.
        if device.type == "cpu":
            job()
        peak = measuring.peak_memory(job, device)
        if device.type == "cuda":
            measuring.waited(job, device, 2)
        once = measuring.seconds(job, device)
        if not tiny:  # a short job's first hundred calls are slower, while the allocator settles
            measuring.waited(job, device, int(WARM_UP_SECONDS / once))
        calls = 1 if tiny or once > 2e-3 else 10  # so that waiting for a GPU is not what is timed
        rounds = 1 if tiny else max(3, min(50, int(SECONDS_A_CASE / once / calls)))
        benchmark.pedantic(measuring.waited, (job, device, calls), rounds=rounds)
        if benchmark.disabled:
            return
        result = {"seconds": benchmark.stats["median"] / calls, "spread": benchmark.stats["iqr"] / calls}
        result |= {"peak_bytes": peak, "floor_seconds": work and work.floor(ceilings)}
        benchmark.extra_info |= result | {"calls_a_round": calls}
        if path := request.config.getoption("--results"):  # at once, so that a run that is cut short keeps it
            cases = json.loads(path.read_text())["cases"] if path.exists() else {}
            cases.setdefault(case, {})[contender] = {k: v and float(f"{v:.4g}") for k, v in result.items()}
            saved = measuring.machine(device, dtype) | {"ceilings": ceilings, "cases": cases}
            path.write_text(json.dumps(saved, indent=1) + "\n")

    return run


@pytest.fixture
def contend(measure, request):
    """`contend(ours, rival, make_job, work)` times `make_job(function)` for this test's contender."""
    contender = request.node.callspec.params["contender"]

    def run(ours, rival, make_job, work=None):
        function = ours if contender in ("fastdims", "graphed") else rival
        job = make_job(torch.compile(function, dynamic=False) if contender == "compiled" else function)
        measure(measuring.graphed(job) if contender in ("graphed", "compiled") else job, work)

    return run


@pytest.fixture(scope="session")
def clip_file(request, tmp_path_factory, tiny):
    """The file of a clip. Encoding them all takes ten minutes of one core, so pytest's cache keeps them."""
    from bench.video.clips import CLIPS, SECONDS, Clip, encoded, longest_video, repeated  # needs PyAV

    if tiny:
        path = encoded(Clip("h264", 360, 10), None, tmp_path_factory.mktemp("clips"), seconds=2)
        path = repeated(path, path.with_name("long.mp4"), SECONDS // 2)
        return lambda clip: path if clip == CLIPS[0] else pytest.skip("one clip is enough to rehearse")
    real = request.config.getoption("--real-data")
    source = real and longest_video(request.getfixturevalue("real_data") / "videos")
    name = "clips-real" if real else "clips-generated"
    folder = (
        request.config.cache.mkdir(name)
        if hasattr(request.config, "cache")
        else tmp_path_factory.mktemp(name)
    )
    return lambda clip: encoded(clip, source, folder)
