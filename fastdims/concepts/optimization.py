"""The update loop that the encoders, the poolings and the summariser share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from fastdims.runtime.progress import progress
from fastdims.store.models import Diverged

Batch = TypeVar("Batch")


def optimize(
    module: nn.Module,
    batches: Sequence[Batch],
    backward: Callable[[Batch], Tensor],
    learning_rate: float,
    description: str,
) -> None:
    """AdamW, warming up over the first tenth and then falling to zero. `backward` returns its loss."""
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=learning_rate, fused=True)
    warm_up = max(1, len(batches) // 10)
    with progress(description, len(batches)) as advance:
        for step, batch in enumerate(batches):
            schedule = min((step + 1) / warm_up, (len(batches) - step) / (len(batches) - warm_up + 1))
            optimizer.param_groups[0]["lr"] = learning_rate * schedule
            loss = backward(batch)
            if not loss.isfinite():
                raise Diverged
            nn.utils.clip_grad_norm_(weights, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
            advance(status=f"loss {loss.item():.3f}")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Leaves the caller's random state as it was."""
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield
