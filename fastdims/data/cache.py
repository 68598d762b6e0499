"""The cache of prepared data: where it is, which entries running jobs use, and what goes when it is full."""

import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fastdims.data import shards
from fastdims.errors import InputError
from fastdims.io.outputs import LOCK, RECORD, locked
from fastdims.runtime.cache import cache_home

DEFAULT_GIGABYTES = 20.0
_LEASES = ".in-use"
_ENTRY_NAME = re.compile(r".*-[0-9a-f]{24}")


class Cache:
    """The folder `$FASTDIMS_CACHE`, or else `fastdims` in the user's cache, of at most `$FASTDIMS_CACHE_GB`.

    A job holds a lock on a file of its own for each entry that it uses, so a killed job holds none.

    Example:
        >>> release = (cache := Cache()).lease(name)
        >>> prepared = prepare(manifest, cache.folder / name, recipe)
        >>> cache.evict()
    """

    def __init__(self) -> None:
        self.folder = cache_home()
        limit = os.environ.get("FASTDIMS_CACHE_GB") or DEFAULT_GIGABYTES
        try:
            self.max_bytes = float(limit) * 1e9
        except ValueError:
            raise InputError(f"FASTDIMS_CACHE_GB must be a number, not {limit!r}") from None

    def lease(self, name: str) -> Callable[[], None]:
        """Keeps an entry from being evicted, until the function that is returned is called."""
        path = self.folder / _LEASES / f"{name}.{os.getpid()}-{secrets.token_hex(4)}"
        with locked(self.folder / _LEASES, wait=True):
            lock = FileLock(path, thread_local=False)
            lock.acquire()

        def release() -> None:
            lock.release()
            with suppress(OSError):
                path.unlink()

        return release

    def leases(self, name: str) -> int:
        """How many leases on an entry are held now."""
        with locked(self.folder / _LEASES, wait=True):
            return self._leased().count(name)

    def evict(self) -> None:
        """Removes the entries that were used longest ago, until the rest fit. One that is in use stays."""
        with locked(self.folder / _LEASES, wait=True):
            entries = [
                entry
                for entry in self.folder.iterdir()
                if _ENTRY_NAME.fullmatch(entry.name)
                and not entry.is_symlink()
                and (entry / shards.SHARDS).is_dir()
            ]
            sizes = {entry: sum(map(_size, shards.shard_files(entry))) for entry in entries}
            total, leased = sum(sizes.values()), self._leased()
            # Each use writes an entry's index again, which changes the time of its folder.
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns):
                if total > self.max_bytes and entry.name not in leased:
                    with suppress(PermissionError):  # another user's
                        _remove(entry)
                        total -= sizes[entry]

    def _leased(self) -> list[str]:
        names = []
        for path in set((self.folder / _LEASES).iterdir()) - {self.folder / _LEASES / LOCK}:
            try:
                with FileLock(path, timeout=0):
                    pass
                path.unlink(missing_ok=True)
            except (Timeout, PermissionError):
                names.append(path.stem)
        return names


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:  # a running job has just renamed it
        return 0


def _remove(entry: Path) -> None:
    named = (entry / name for name in (shards.INDEX, shards.SKIPPED, RECORD, LOCK, ".lock"))
    for file in (*named, *shards.shard_files(entry)):
        file.unlink(missing_ok=True)
    with suppress(OSError):  # someone has put other files there
        (entry / shards.SHARDS).rmdir()
        entry.rmdir()
