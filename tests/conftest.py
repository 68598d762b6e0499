import os
import signal
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from fastdims import native
from fastdims.ops import use_backend

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = find_spec("triton") is not None

if HAS_TRITON and not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported
    from tests.kernels import interpreter

    interpreter.install()

torch.backends.cudnn.allow_tf32 = False  # the oracles are exact, and cuDNN rounds fp32 by default

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

# A background job ignores SIGINT, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Puts NaN in all memory that nothing wrote."""

    def poisoned(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is torch.Tensor and tensor.is_floating_point():
                tensor.detach().fill_(torch.nan)
            return tensor

        return allocate_poisoned

    for owner, name in [(torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")]:
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))


@pytest.fixture(params=["torch", "native", "triton"])
def backend(request, poisoned_memory):
    """Runs a test on the PyTorch path and on both kinds of kernels."""
    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("needs Triton")
    if request.param == "native":
        if not native.is_loaded():
            pytest.skip(native.cpu_path().reason)
        if HAS_GPU or request.node.callspec.params.get("dtype", torch.float32) != torch.float32:
            pytest.skip("the C++ kernels take float32 on the CPU")

    with use_backend("auto" if request.param == "native" else request.param):
        yield request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param
