"""What has been checked on this GPU. Each check runs once for a card, its driver and the installed code."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from subprocess import SubprocessError
from threading import RLock

import torch

from fastdims.errors import InputError, one_line
from fastdims.runtime.cache import cache_home
from fastdims.runtime.progress import log


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None
    """Why it must not run."""
    milliseconds: float | None = None
    """Of a kernel that was timed, as is `library_milliseconds`."""
    library_milliseconds: float | None = None

    @property
    def is_slower(self) -> bool:
        return (self.milliseconds or 0) > (self.library_milliseconds or 0)

    def __str__(self) -> str:
        if self.fault:
            return f"FAILED: {self.fault}"
        if self.milliseconds is None:
            return "ok"
        times = f"{self.milliseconds:.3f} ms, and the library {self.library_milliseconds:.3f} ms"
        return f"ok, but slower, so not used: {times}" if self.is_slower else f"ok: {times}"


_verdicts: dict[tuple[torch.device, str], Verdict] = {}
_reported: set[str] = set()
_checking = RLock()  # the check of a graph meets those of its kernels
_locked_folders: set[Path] = set()


def switch(variable: str) -> bool | None:
    """An environment variable that is `on` or `off`; or `auto`, which leaves it to the check."""
    value = os.environ.get(variable, "").strip().lower() or "auto"
    meanings = {"on": True, "1": True, "off": False, "0": False, "auto": None}
    if value not in meanings:
        raise InputError(f"{variable} must be auto, on or off, not {value!r}")
    return meanings[value]


def verdict_on(subject: str, case: str, device: torch.device, check: Callable[[], Verdict]) -> Verdict:
    """From memory, from the disk, or else from `check`, whose exception is a fault too.

    `subject` names a kernel or a graph, and `case` its type and sizes. A subject's first fault is reported.
    """
    key = f"{subject} ({case})"
    if verdict := _verdicts.get((device, key)):
        return verdict
    if torch.cuda.is_current_stream_capturing():
        # Only the caller's own capture gets here, and only with no warm-up.
        return _read(_file(device, key)) or Verdict("not yet checked, and a capture is under way")
    with _checking:
        verdict = _verdicts.get((device, key)) or _read(_file(device, key)) or _decide(device, key, check)
        _verdicts[device, key] = verdict
        if verdict.fault and subject not in _reported:
            _reported.add(subject)
            log.warning(f"note: {key} is not used, and PyTorch's own path runs instead: {verdict.fault}")
    return verdict


def consulted() -> dict[str, Verdict]:
    """The verdicts that this process has asked for, in order."""
    return {key: verdict for (_, key), verdict in list(_verdicts.items())}


def forget(device: torch.device) -> None:
    """Makes every check of this card run again."""
    with _checking, _alone(folder := _folder(device)):
        _verdicts.clear()
        for file in folder.glob("*.json"):
            file.unlink()


def _decide(device: torch.device, key: str, check: Callable[[], Verdict]) -> Verdict:
    file = _file(device, key)
    with _alone(file.parent):
        if verdict := _read(file):  # another process was first
            return verdict
        try:
            verdict = check()
        except Exception as error:  # whatever a driver or compiler raises is the finding
            verdict = Verdict(one_line(error))
            if _can_pass(error):
                return verdict
        with suppress(OSError):  # with a read-only home, each process checks for itself
            file.write_text(json.dumps({"of": key, "verdict": asdict(verdict)}))
    try:
        torch.cuda.current_stream(device).synchronize()
    except RuntimeError as error:
        raise InputError(f"{key} crashed the GPU's context; run again, and it will not be used") from error
    return verdict


def _can_pass(error: BaseException | None) -> bool:
    """A full GPU, a full disk or a failed C compiler says nothing about the card."""
    while error:
        if isinstance(error, MemoryError | OSError | SubprocessError) or "out of memory" in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False


@contextmanager
def _alone(folder: Path) -> Iterator[None]:
    """Two checks at once would spoil each other's timing. The caller holds `_checking`."""
    from filelock import FileLock

    with ExitStack() as held:
        if folder not in _locked_folders:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(folder / ".lock"))
            _locked_folders.add(folder)
            held.callback(_locked_folders.remove, folder)
        yield


def _read(file: Path) -> Verdict | None:
    try:
        return Verdict(**json.loads(file.read_bytes())["verdict"])
    except (OSError, ValueError):  # absent, or half written
        return None


def _file(device: torch.device, key: str) -> Path:
    return _folder(device) / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def _folder(device: torch.device) -> Path:
    return cache_home() / "verdicts" / _fingerprint(device)


@cache
def _fingerprint(device: torch.device) -> str:
    """Of the card and of all the software that a verdict depends on."""
    card, driver = torch.cuda.get_device_properties(device), Path("/proc/driver/nvidia/version")
    facts = [
        (card.name, card.major, card.minor, card.multi_processor_count),
        driver.read_text() if driver.exists() else "",
        (torch.__version__, torch.version.cuda, torch.backends.cudnn.version()),
        [found.version for found in metadata.distributions(name="triton")],
        os.environ.get("TRITON_INTERPRET"),
    ]
    digest = hashlib.sha256(repr(facts).encode())
    # The source stands for the release, so that an edited checkout is checked again.
    for package in filter(None, map(find_spec, ("fastdims", "fastdims_kernels"))):
        for folder in package.submodule_search_locations or ():
            for source in sorted(Path(folder).rglob("*.py")):
                digest.update(source.read_bytes())
    return digest.hexdigest()[:24]
