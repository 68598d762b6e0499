import pytest
import torch

from fastdims.native import library


@pytest.fixture(params=library.instruction_sets())
def instruction_set(request, poisoned_memory):
    """Runs a test on each build of the kernels that this CPU can run."""
    if not library.is_loaded():
        pytest.skip(library.cpu_path().reason)
    with library.use_instruction_set(request.param):
        yield request.param


@pytest.fixture
def all_jobs_shared():
    """Even the smallest job is cut up among the threads."""
    kernels = library._module
    before = kernels.share_jobs_from(0)
    yield
    kernels.share_jobs_from(before)


@pytest.fixture
def use_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
