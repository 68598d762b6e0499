"""Work shared among the processes of `torchrun`. One process alone is a group of one."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from fastdims.runtime.device import pick_device

T = TypeVar("T")


@contextmanager
def process_group(device: str | None) -> Iterator[None]:
    """Joins the other processes, if `torchrun` started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or _group():
        yield
        return
    import torch

    if on_gpu := (chosen := pick_device(device)).type == "cuda":
        torch.cuda.set_device(chosen)
    # A process may wait hours for another's share of the videos.
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=timedelta(days=1)
    )
    yield
    barrier()
    torch.distributed.destroy_process_group()


def rank() -> int:
    return group.get_rank() if (group := _group()) else 0


def world_size() -> int:
    return group.get_world_size() if (group := _group()) else 1


def gather(value: T) -> list[T]:
    """Every process's value, in order of rank."""
    values = [value] * world_size()
    if group := _group():
        group.all_gather_object(values, value)
    return values


def barrier() -> None:
    gather(None)


def _group() -> Any:
    # Preparing text needs no torch, and if torch is not loaded there is no group.
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
