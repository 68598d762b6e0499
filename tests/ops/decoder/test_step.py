import pytest
import torch

from fastdims.ops import use_backend
from fastdims.ops.decoder import step
from fastdims.ops.trial import Draw
from tests.oracle import assert_near

pytest.importorskip("triton")

SMALL = {"hidden": 12, "value": 20, "key": 10, "embedding": 6, "output": 9, "rows": 2, "source": 70}
WIDE = {"hidden": 270, "value": 530, "key": 140, "embedding": 520, "output": 130, "rows": 1, "source": 5}


@pytest.mark.parametrize(
    ("sizes", "beams", "plain"), [(SMALL, 4, False), (SMALL, 1, True), (SMALL, 9, True), (WIDE, 3, False)]
)
def test_the_kernels_match_pytorch_in_float64(sizes, beams, plain, device, dtype):
    """tests/model compares PyTorch's path with the textbook model."""
    if sizes is WIDE and dtype != torch.float32:
        pytest.skip("one type covers the loops over wide rows")

    def two_steps(backend, held_in):
        with use_backend(backend), torch.no_grad():
            draw = Draw(device, held_in, rounding=dtype)
            return step._trial(
                draw, beams=beams, versions=2 - plain, covered=not plain, sigmoid=plain, **sizes
            )()

    for actual, expected in zip(two_steps("triton", dtype), two_steps("torch", torch.float64), strict=True):
        for name, got, wanted in zip(actual._fields, actual, expected, strict=True):
            assert_near(got, wanted, dtype, name)
