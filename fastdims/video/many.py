"""Read many videos, a few ahead of the caller."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Unpack

import torch

from fastdims.errors import InputError
from fastdims.video import cuda
from fastdims.video.drawing import MAX_THREADS
from fastdims.video.options import Options, Request, resolve_device
from fastdims.video.reader import Choice, File, Frames, read_request


def read_many(
    videos: Iterable[tuple[File, Choice]], *, threads: int | None = None, **options: Unpack[Options]
) -> Iterator[Frames | InputError]:
    """Call `read_frames` for each video, decoding up to two videos a thread ahead while the caller works.

    Args:
        videos: (path, indices) pairs, as `read_frames` takes them.
        threads: How many videos are decoded at a time. By default torch's number of threads.
        **options: The other keywords of `read_frames`.

    Returns:
        Each video's frames, in order. One that cannot be read gives its error instead, so that a bad file
        ends no long job.

    Example:
        >>> for frames in read_many(((path, Evenly(10)) for path in paths), size=(224, 224)):
        ...     if not isinstance(frames, InputError):
        ...         features = model(frames.data)
    """
    threads = torch.get_num_threads() if threads is None else threads
    device = resolve_device(options.get("device", "cpu"))
    keywords: dict[str, Any] = {**options, "device": device}
    request = Request(**keywords, threads=threads)
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    videos = iter(videos)
    first = list(islice(videos, threads))
    request = replace(request, threads=min(threads // max(len(first), 1), MAX_THREADS))

    def read(path: File, indices: Choice) -> Frames | InputError:
        try:
            with cuda.on_stream(stream):
                return read_request(path, indices, request)
        except InputError as error:
            return InputError(*error.args)  # without the traceback, which holds the decoder's pictures

    pool = ThreadPoolExecutor(threads, "fastdims-read")
    pending: deque[Future[Frames | InputError]] = deque()
    try:
        for path, indices in chain(first, videos):
            pending.append(pool.submit(read, path, indices))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
