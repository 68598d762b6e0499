"""Progress bars and notes. Both go to stderr, so that stdout holds only results."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("fastdims")
"""Warnings show by default. The command line shows `info` too."""


@contextmanager
def progress(description: str, total: float | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(steps=1, status=None)`. The bar shows on a terminal only, and from one process."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    # A bar replaces stderr while it shows, and two threads would put it back in the wrong order.
    leads = os.environ.get("RANK", "0") == "0" and threading.current_thread() is threading.main_thread()
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[status]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal and leads),
    ) as bar:
        task = bar.add_task(description, total=total, completed=done, status="")

        def advance(steps: float = 1, status: str | None = None) -> None:
            fields: dict[str, Any] = {} if status is None else {"status": status}
            bar.update(task, advance=steps, **fields)

        yield advance


def track(items: Iterable[T], description: str, total: float | None = None) -> Iterator[T]:
    if total is None and hasattr(items, "__len__"):
        total = items.__len__()
    with progress(description, total) as advance:
        for item in items:
            yield item
            advance()
