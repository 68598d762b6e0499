"""The one rule for writing.

A command removes or replaces only what fastdims recorded as its own, never one of its inputs, and only once
the replacement is whole. One job at a time writes to a folder.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

from fastdims.errors import InputError
from fastdims.io.files import PARTIAL_NAME, atomic, json_bytes, write_bytes
from fastdims.io.keys import digest
from fastdims.runtime import distributed

RECORD, LOCK = ".fastdims.jsonl", ".fastdims.lock"
_ANY_CONTENT = "any"
_HASHED_BYTES = 2**20  # all of a file that a person would edit, and little of one that holds weights

Inputs = Iterable[str | os.PathLike | None]


class _Entry(NamedTuple):
    """A line of the record."""

    name: str
    owner: str
    content: str | None
    """A hash of what was written, `_ANY_CONTENT` for a file that grows, or None for one that was removed."""


class Outputs:
    """The files that one kind of job keeps in a folder, which may hold other files too.

    A hidden record lists each file that was written, with a hash of it. A file that is not listed, or has
    been changed since, is the user's. Write inside `with`, which makes the folder and holds its lock.
    `adopt`, `check` and `names` also work before it, to refuse ahead of long work. Threads may share one.

    Args:
        folder: Where the files go. All names are relative to it, with `/` between their parts.
        owner: The kind of job, such as `summarize`. It cannot replace the files of another kind.
        inputs: Files that the job reads. They are protected under any spelling or link. None is skipped.
        wait: Wait for another job that holds the folder. The default refuses.
        together: Every process of a `torchrun` group enters, and the first holds the lock for all.

    Example:
        >>> with Outputs("result", "summarize", inputs=["article.txt"]) as outputs:
        ...     outputs.check("summary.json", "cover-1.jpg")
        ...     outputs.write_json("summary.json", {"summary": "..."})
        ...     with outputs.replacing("cover-1.jpg") as partial:
        ...         image.save(partial)
    """

    def __init__(
        self,
        folder: Path | str,
        owner: str,
        inputs: Inputs = (),
        *,
        wait: bool = False,
        together: bool = False,
    ) -> None:
        self.folder, self.owner = Path(folder), owner
        self.staging_folder = self.folder / f".fastdims-staging-{digest(owner)[:8]}"
        self._wait, self._together = wait, together
        self._holds_the_lock = not together or distributed.rank() == 0
        self._inputs = _identities(inputs)
        self._adopted: set[str] = set()
        self._held: ExitStack | None = None
        self._entries = self._read_record()

    def __enter__(self) -> Self:
        with ExitStack() as held:
            if self._holds_the_lock:
                held.enter_context(locked(self.folder, self._wait))
            if self._together:
                distributed.barrier()
                self.folder.mkdir(parents=True, exist_ok=True)  # the machines may share no disk
            self._entries = self._read_record()
            self._held = held.pop_all()
        self._record_adopted()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        with self._held or ExitStack():
            self._held = None
            if not error_type and self._together:
                distributed.barrier()
            if not error_type and self._holds_the_lock:
                self._compact_record()

    def protect(self, inputs: Inputs) -> None:
        """Adds input files, such as those that a manifest turns out to name."""
        self._inputs |= _identities(inputs)

    def adopt(self, names: Iterable[str], *, even_if_recorded: bool = False) -> None:
        """Takes files as this job's own that were written before there was a record.

        Args:
            names: Files whose content shows them to be ours, or that such a file names. Those that are
                missing or lie outside the folder are passed over.
            even_if_recorded: Also take files that have changed since they were recorded.
        """
        inside = (name for name in names if _is_inside(name) and (self.folder / name).is_file())
        self._adopted.update(name for name in inside if even_if_recorded or name not in self._entries)
        if self._held:
            self._record_adopted()

    def owns(self, name: str) -> bool:
        """Whether the file exists, and is as a job of this kind left it."""
        if not (path := self.folder / name).is_file():
            return False
        written = {entry.content for entry in self._entries.get(name, ()) if entry.owner == self.owner}
        if name in self._adopted or _ANY_CONTENT in written:
            return True
        return bool(written) and _content_hash(path) in written

    def names(self) -> list[str]:
        """The files that this kind of job owns."""
        return sorted(filter(self.owns, {*self._entries, *self._adopted}))

    def check(self, *names: str) -> None:
        """Raises `InputError` unless each of these files may be written."""
        _require_folder(self.folder)
        for name in names:
            if not _is_inside(name):
                raise InputError(f"{name}: an output must lie inside {self.folder}")
            is_own = self.owns(name)
            if not is_own and self._together and (self.folder / name).exists():
                self._entries = self._read_record()  # another process of the group may have just written it
                is_own = self.owns(name)
            _require_replaceable(self.folder / name, self._inputs, is_own)

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Yields a temporary path to write to, which becomes the file if the block ends with no error."""
        self.check(name)
        with atomic(self.folder / name) as partial:
            yield partial
            self.check(name)
            self._record(name, _content_hash(partial))

    def write_bytes(self, name: str, data: bytes) -> Path:
        """Writes a whole file, and returns its path."""
        with self.replacing(name) as partial:
            partial.write_bytes(data)
        return self.folder / name

    def write_json(self, name: str, value: Any) -> Path:
        """Writes a whole JSON file, and returns its path."""
        return self.write_bytes(name, json_bytes(value))

    def growing(self, name: str, *, just_made: bool = False) -> Path:
        """Claims a file that will be appended to, such as a journal, and returns its path.

        Args:
            name: The file.
            just_made: A library that names its own files has just made it for this job.
        """
        if not just_made:
            self.check(name)
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        self._record(name, _ANY_CONTENT)
        return path

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields an empty folder for files that belong together. Fill it, then pass it to `move_in`."""
        shutil.rmtree(self.staging_folder, ignore_errors=True)  # left by a killed job
        self.staging_folder.mkdir()
        try:
            yield self.staging_folder
        finally:
            shutil.rmtree(self.staging_folder, ignore_errors=True)

    def move_in(self, staged: Path, names: Iterable[str] | None = None) -> list[str]:
        """Moves whole files into the folder, or refuses before the first has moved.

        Args:
            staged: A folder on the same file system.
            names: Which of its files, in the order to move them. The default is all, at any depth.

        Returns:
            The names that moved.
        """
        if names is None:
            names = files_in(staged)
        self.check(*(names := list(names)))
        for name in names:
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (staged / name).open("rb+") as file:
                os.fsync(file.fileno())
            self._record(name, _content_hash(staged / name))
            (staged / name).replace(path)
        return names

    def remove(self, *names: str) -> None:
        """Removes those of the files that this job owns and does not read, and any subfolder that empties."""
        for name in names:
            if self.owns(name) and _identity(path := self.folder / name) not in self._inputs:
                path.unlink(missing_ok=True)
                self._record(name, None)
                if (
                    path.parent != self.folder
                    and not path.parent.is_symlink()
                    and not any(path.parent.iterdir())
                ):
                    path.parent.rmdir()

    def remove_partial_files(self, *subfolders: str) -> None:
        """Removes what a killed job had half written, here and in the subfolders. Call it before writing."""
        for folder in (self.folder, *(self.folder / name for name in subfolders)):
            for file in folder.glob(".*.partial*"):
                if re.fullmatch(PARTIAL_NAME, file.name):
                    file.unlink(missing_ok=True)

    def _record_adopted(self) -> None:
        while self._adopted:
            if (path := self.folder / (name := self._adopted.pop())).is_file() and not self.owns(name):
                self._record(name, _content_hash(path))

    def _record(self, name: str, content: str | None) -> None:
        if not self._held:
            raise RuntimeError("write inside `with outputs:`, which holds the folder's lock")
        entry = _Entry(name, self.owner, content)
        # One appended write, so that processes can share the file. It starts a line, in case a kill cut one.
        with (self.folder / RECORD).open("ab", buffering=0) as record:
            record.write(b"\n" + json.dumps(entry).encode())
        _add(self._entries, entry)

    def _read_record(self) -> dict[str, list[_Entry]]:
        entries: dict[str, list[_Entry]] = {}
        path = self.folder / RECORD
        lines = path.read_bytes().splitlines() if path.is_file() else []
        for line in lines:
            try:
                entry = _Entry(*json.loads(line))
                if _is_inside(entry.name):
                    _add(entries, entry)
            except (ValueError, TypeError):
                continue  # cut short by a kill, before its file was in place
        return entries

    def _compact_record(self) -> None:
        """Leaves one line a file, in order, so that the record does not depend on how often a job stopped."""
        lines = []
        for name, versions in sorted(self._read_record().items()):
            if (path := self.folder / name).is_file():
                earlier, latest = versions[0], versions[-1]
                never_replaced = latest.content not in (
                    earlier.content,
                    _ANY_CONTENT,
                ) and earlier.content == _content_hash(path)
                lines.append(json.dumps(earlier if never_replaced else latest) + "\n")
        if lines:
            write_bytes(self.folder / RECORD, "".join(lines).encode())
        else:
            (self.folder / RECORD).unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Makes a folder, and keeps other jobs out of it. `Outputs` holds this lock.

    Args:
        folder: The folder.
        wait: Wait for a job that holds it. The default raises `InputError`.

    Example:
        >>> with locked(Path("model")):
        ...     pass
    """
    from filelock import FileLock, Timeout

    _require_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(folder / LOCK, timeout=-1 if wait else 0))
        except Timeout:
            raise InputError(f"{folder}: another job is writing to it") from None
        yield


def check_file(path: Path, inputs: Inputs, is_own: Callable[[Path], bool]) -> None:
    """The rule for a single file in a folder of the user's, where no record is kept. Write it with `atomic`.

    Args:
        path: The file to be written.
        inputs: Files that the job reads.
        is_own: Tells from an existing file's content whether this command wrote it.

    Example:
        >>> check_file(Path("rows.jsonl"), ["test.jsonl"], is_own=holds_predictions)
    """
    _require_replaceable(path, _identities(inputs), is_own=path.is_file() and is_own(path))


def write_new(path: Path | str, data: bytes) -> Path:
    """Writes a file into a folder of the user's, replacing nothing and leaving no record.

    Args:
        path: The name wanted. If other content has it, `NAME (2).EXT` is tried, and so on.
        data: The content.

    Returns:
        The file that holds `data`, which may be one that held the same bytes already.

    Example:
        >>> write_new("video-frame-12.jpg", jpeg)
        PosixPath('video-frame-12.jpg')
    """
    wanted = Path(path)
    wanted.parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        path = wanted if number == 1 else wanted.with_stem(f"{wanted.stem} ({number})")
        try:
            path.touch(exist_ok=False)  # claims the name against other jobs
        except FileExistsError:
            if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
                break
            continue
        try:
            write_bytes(path, data)
        except BaseException:
            path.unlink()
            raise
        break
    return Path(path)


def files_in(folder: Path) -> list[str]:
    """The names of a folder's files at any depth, but for hidden ones such as the record and the lock."""
    names = (file.relative_to(folder) for file in folder.rglob("[!.]*") if file.is_file())
    return sorted(name.as_posix() for name in names)


def _add(entries: dict[str, list[_Entry]], entry: _Entry) -> None:
    # A file is recorded just before it is renamed, so after a kill the one before may still be there.
    if entry.content is None:
        entries.pop(entry.name, None)
    else:
        entries[entry.name] = [*entries.get(entry.name, ())[-1:], entry]


def _require_replaceable(path: Path, inputs: set[tuple[int, int]], is_own: bool) -> None:
    if _identity(path) in inputs:
        raise InputError(f"{path}: the output would replace an input; write it somewhere else")
    if os.path.lexists(path) and not is_own:
        raise InputError(
            f"{path} is in the way: this command did not write it, or it has changed since. "
            "Move it, or write somewhere else"
        )


def _require_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: not a folder")


def _is_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def _identities(paths: Inputs) -> set[tuple[int, int]]:
    return {identity for path in paths if path and (identity := _identity(path))}


def _identity(path: str | os.PathLike) -> tuple[int, int] | None:
    try:
        state = Path(path).stat()
    except (OSError, ValueError):
        return None
    return state.st_dev, state.st_ino


def _content_hash(path: Path) -> str:
    with path.open("rb") as file:
        start = hashlib.sha256(file.read(_HASHED_BYTES)).hexdigest()[:16]
        return f"{file.seek(0, os.SEEK_END)}-{start}"
