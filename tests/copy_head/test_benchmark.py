"""The benchmark's two heads do the same work."""

import torch
from torch.testing import assert_close

from bench.copy_head import Case, bart_base, contending, make_job


def test_the_two_heads_train_and_search_alike():
    bart, results = bart_base(tiny=True), {}
    for contender in "fastdims", "scatter_add":
        model = contending(bart, contender)
        step = make_job(model, Case(rows=2, source=8, target=4), torch.device("cpu"), torch.float32)
        search = make_job(
            model, Case(rows=2, source=8, target=4, beams=2), torch.device("cpu"), torch.float32
        )
        results[contender] = step(), step(), search()
    assert_close(results["fastdims"], results["scatter_add"])
