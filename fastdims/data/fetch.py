"""Fetches one file over http(s), by RFC 9110. This is the only place where a data file's link is opened."""

import http.client
import json
import re
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.message import Message
from email.utils import parsedate_to_datetime
from pathlib import Path
from threading import Event
from typing import NamedTuple, Self

from urllib3 import Retry
from urllib3.exceptions import InvalidHeader, MaxRetryError

from fastdims.data.guard import Refused, ascii_url, guarded_opener
from fastdims.data.media_check import media_fault
from fastdims.io.files import atomic, peek_json

MIN_BYTES_A_SECOND = 4096
MAX_WAIT = 120
"""Seconds. A link whose server asks for a longer wait is left for the next run."""

_WORTH_RETRYING = (408, 416, 425, 429, 500, 502, 503, 504)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)", re.IGNORECASE)
_CHUNK_BYTES = 2**18


class Limits(NamedTuple):
    """What a download may cost.

    Attributes:
        timeout: Seconds that a server may stay silent.
        retries: Further attempts after a failure that may pass.
        max_bytes: Of one file.
        allow_private: Whether links may lead to loopback and private addresses.

    Example:
        >>> Limits(retries=0).timeout
        30
    """

    timeout: float = 30
    retries: int = 3
    max_bytes: int = 1000 * 2**20
    allow_private: bool = False


class DeadLink(Exception):
    """A link gave no file. `may_pass` says that another attempt might, after `wait` seconds."""

    def __init__(self, cause: str, *, may_pass: bool = False, wait: float = 0):
        super().__init__(cause)
        self.may_pass, self.wait = may_pass, wait


class _Version(NamedTuple):
    """Which version of a file the bytes so far belong to. It is stored beside them."""

    etag: str = ""
    modified: str = ""
    if_range: str = ""
    """The strong validator, without which a transfer cannot go on (section 13.1.5)."""
    coding: str = ""
    size: int | None = None

    @classmethod
    def of(cls, headers: Message, size: int | None) -> Self:
        etag, modified = headers.get("ETag", "").strip(), headers.get("Last-Modified", "").strip()
        if etag:
            if_range = "" if etag.startswith("W/") else etag
        else:
            if_range = modified if _is_strong_date(modified, headers.get("Date", "")) else ""
        coding = headers.get("Content-Encoding", "").strip().lower().replace("identity", "")
        return cls(etag=etag, modified=modified, if_range=if_range, coding=coding, size=size)

    def contradicts(self, other: Self) -> bool:
        """A 206 need not repeat what the client knows (section 15.3.7), but what it states must agree."""
        pairs = [(self.etag, other.etag), (self.size, other.size)]
        if not (self.etag and other.etag):
            pairs.append((self.modified, other.modified))
        return any(held and sent and held != sent for held, sent in pairs) or other.coding not in (
            "",
            self.coding,
        )


class _Transfer:
    """The bytes of an unfinished file, and their version."""

    def __init__(self, path: Path):
        self.part, self._note = path.with_name(f"{path.name}.part"), path.with_name(f"{path.name}.tag")
        note = peek_json(self._note)
        self.version = _Version(**note) if set(note) == set(_Version._fields) else _Version()

    @property
    def resumable_bytes(self) -> int:
        return self.part.stat().st_size if self.version.if_range and self.part.exists() else 0

    def begin(self, version: _Version) -> None:
        self.part.write_bytes(b"")
        self._note.write_text(json.dumps(version._asdict()))
        self.version = version

    def discard(self) -> None:
        self.part.unlink(missing_ok=True)
        self._note.unlink(missing_ok=True)
        self.version = _Version()


class Fetcher:
    """Fetches videos and images. Threads may share one.

    Args:
        limits: What each download may cost.

    Attributes:
        stop: Once it is set, every transfer ends at its next bytes, and writes no more.

    Example:
        >>> Fetcher(Limits())(url, Path("a.mp4"), is_video=True)  # doctest: +SKIP
    """

    def __init__(self, limits: Limits):
        self.limits, self.stop = limits, Event()
        self._retry = Retry(limits.retries, status_forcelist=_WORTH_RETRYING, backoff_factor=0.25)
        self._opener = guarded_opener(limits.allow_private)
        self._opener.addheaders = [("User-Agent", "Mozilla/5.0 (compatible; fastdims)")]

    def __call__(self, url: str, path: Path, *, is_video: bool) -> None:
        """Writes `path` once it is whole. Raises `DeadLink` if the link is at fault, or else `OSError`."""
        transfer, retry = _Transfer(path), self._retry
        while True:
            try:
                length_was_stated = self._receive(url, transfer)
                self._finish(transfer, path, is_video, length_was_stated)
                return
            except DeadLink as dead:
                if self.stop.is_set():
                    raise
                if not dead.may_pass:
                    transfer.discard()
                    raise
                try:
                    retry = retry.increment("GET", url, error=dead)
                except MaxRetryError:
                    raise dead from None
                if dead.wait > MAX_WAIT:
                    raise DeadLink(f"{dead}; the server asks for a wait of {dead.wait:.0f} s") from None
                if self.stop.wait(max(dead.wait, retry.backoff_factor, retry.get_backoff_time())):
                    raise

    def _receive(self, url: str, transfer: _Transfer) -> bool:
        """Brings the transfer to its end. Returns whether the server said where that is."""
        received = transfer.resumable_bytes
        headers = {"Range": f"bytes={received}-", "If-Range": transfer.version.if_range} if received else {}
        with self._as_dead_link(transfer):
            request = urllib.request.Request(ascii_url(url), headers=headers)
            response = self._opener.open(request, timeout=self.limits.timeout)
        with response:
            self._check_not_stopped()
            if response.headers.get_content_type() == "text/html" and not received:
                raise DeadLink("a web page, not a video or an image")
            if response.status == 206:
                _check_part(response.headers, transfer, received)
            else:
                transfer.begin(_Version.of(response.headers, response.length))
                received = 0
            stated_end = None if response.length is None else received + response.length
            size = transfer.version.size or stated_end
            self._check_size(size or 0)
            with transfer.part.open("ab", buffering=0) as file:
                for chunk in self._chunks(response, transfer):
                    received += len(chunk)
                    self._check_size(received)
                    file.write(chunk)
        if size not in (None, received):
            raise DeadLink("the connection closed before the end of the file", may_pass=True)
        # A relay that loses its own source still ends its chunks properly, so only a length is trusted.
        return size is not None

    def _finish(self, transfer: _Transfer, path: Path, is_video: bool, length_was_stated: bool) -> None:
        try:
            with atomic(path) as whole:
                if transfer.version.coding:
                    self._decode(transfer, whole)
                else:
                    transfer.part.replace(whole)
                if fault := media_fault(whole, is_video=is_video, length_was_stated=length_was_stated):
                    raise DeadLink(fault, may_pass=not length_was_stated)
        finally:
            transfer.discard()

    def _decode(self, transfer: _Transfer, path: Path) -> None:
        """Undoes a Content-Encoding. Ranges count the coded bytes, so this waits until all have come."""
        decoder = zlib.decompressobj(32 + zlib.MAX_WBITS)  # gzip or deflate, by its header
        with transfer.part.open("rb") as coded, path.open("wb") as file:
            try:
                while not decoder.eof:
                    data = decoder.unconsumed_tail or coded.read(_CHUNK_BYTES)
                    if not file.write(decoder.decompress(data, _CHUNK_BYTES)) and not data:
                        raise DeadLink("the connection closed before the end of the file", may_pass=True)
                    self._check_size(file.tell())
            except zlib.error:
                raise DeadLink(f"its {transfer.version.coding} encoding cannot be read") from None

    def _chunks(self, response: http.client.HTTPResponse, transfer: _Transfer) -> Iterator[bytes]:
        deadline = time.monotonic() + self.limits.timeout
        while True:
            with self._as_dead_link(transfer):
                chunk = response.read1(_CHUNK_BYTES)
            self._check_not_stopped()
            if not chunk:
                return
            yield chunk
            deadline += len(chunk) / MIN_BYTES_A_SECOND
            if time.monotonic() > deadline:
                raise DeadLink("timed out: the server is too slow", may_pass=True)

    def _check_not_stopped(self) -> None:
        if self.stop.is_set():
            raise DeadLink("stopped")

    def _check_size(self, size: int) -> None:
        if size > self.limits.max_bytes:
            raise DeadLink(f"larger than the limit of {self.limits.max_bytes / 2**20:g} MB")

    @contextmanager
    def _as_dead_link(self, transfer: _Transfer) -> Iterator[None]:
        try:
            yield
        except urllib.error.HTTPError as error:
            error.close()
            if error.code == 416:  # the next attempt starts over
                transfer.discard()
            wait = 0.0
            with suppress(InvalidHeader, OverflowError, ValueError):
                wait = self._retry.parse_retry_after(error.headers.get("Retry-After", "0"))
            may_pass = error.code in self._retry.status_forcelist
            raise DeadLink(f"HTTP {error.code}", may_pass=may_pass, wait=wait) from None
        except Refused as refusal:
            raise DeadLink(str(refusal)) from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = str(getattr(error, "reason", error)) or type(error).__name__
            raise DeadLink(cause, may_pass=not isinstance(error, ValueError)) from None


def _check_part(headers: Message, transfer: _Transfer, received: int) -> None:
    """Refuses a 206 that does not continue the bytes held (section 15.3.7.3)."""
    span = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())
    sent = _Version.of(headers, int(span[2]) if span and span[2] != "*" else None)
    if not span or int(span[1]) != received or (received and transfer.version.contradicts(sent)):
        transfer.discard()
        raise DeadLink("the server sent a part of another file, or another part", may_pass=True)
    if not received:
        transfer.begin(sent)
    elif sent.size:
        transfer.version = transfer.version._replace(size=sent.size)


def _is_strong_date(modified: str, date: str) -> bool:
    """A file can change twice within the second of its Last-Modified (section 8.8.2.2)."""
    try:
        return (parsedate_to_datetime(date) - parsedate_to_datetime(modified)).total_seconds() >= 1
    except (TypeError, ValueError):
        return False
