"""Fetches one file over http(s). This is the only place where a link from a data file is opened."""

import http.client
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import punctuation
from threading import Event
from typing import NamedTuple
from urllib.parse import quote

from fastdims.data.guard import Guard, GuardedHTTP, GuardedHTTPS, Refused

MIN_BYTES_A_SECOND = 4096
_WORTH_RETRYING = (408, 416, 425, 429, 500, 502, 503, 504)


class Limits(NamedTuple):
    timeout: float = 30
    retries: int = 3
    max_bytes: int = 1000 * 2**20
    allow_private: bool = False


class DeadLink(Exception):
    def __init__(self, cause: str, retry: bool = False, wait: float = 0):
        super().__init__(cause)
        self.retry, self.wait = retry, wait


class Fetcher:
    def __init__(self, limits: Limits):
        self.limits, self.stop = limits, Event()
        # Built by hand, since the standard opener also reads file: and ftp: links.
        self._opener = urllib.request.OpenerDirector()
        self._opener.addheaders = [("User-Agent", "Mozilla/5.0 (compatible; fastdims)")]
        for handler in (
            Guard(limits.allow_private),
            urllib.request.ProxyHandler(),
            GuardedHTTP(),
            GuardedHTTPS(context=ssl.create_default_context()),
            urllib.request.HTTPRedirectHandler(),
            urllib.request.HTTPDefaultErrorHandler(),
            urllib.request.HTTPErrorProcessor(),
        ):
            self._opener.add_handler(handler)

    def __call__(self, url: str, path: Path) -> None:
        """Raises DeadLink if the link is at fault, and OSError if the disk is."""
        part, tag = (path.with_name(f"{path.name}.{suffix}") for suffix in ("part", "tag"))
        for attempt in range(self.limits.retries + 1):
            try:
                self._attempt(url, part, tag)
                part.replace(path)
                tag.unlink(missing_ok=True)
                return
            except DeadLink as dead:
                if not dead.retry:
                    part.unlink(missing_ok=True)
                    tag.unlink(missing_ok=True)
                pause = min(60, max(dead.wait, 0.25 * 2**attempt))
                if not dead.retry or attempt == self.limits.retries or self.stop.wait(pause):
                    raise

    def _attempt(self, url: str, part: Path, tag: Path) -> None:
        # Without a tag to show that the file is unchanged, its two halves might not match.
        version = tag.read_text("latin-1") if tag.exists() and part.exists() else ""
        have = part.stat().st_size if version else 0
        headers = {"Range": f"bytes={have}-", "If-Range": version} if have else {}
        with _as_dead_link(tag):
            request = urllib.request.Request(quote(url, safe=punctuation), headers=headers)
            response = self._opener.open(request, timeout=self.limits.timeout)
        with response:
            if response.status != 206:
                have = 0
            elif not response.headers.get("Content-Range", "").startswith(f"bytes {have}-"):
                tag.unlink(missing_ok=True)
                raise DeadLink("the server sent another part of the file", retry=True)
            if response.headers.get_content_type() in ("text/html", "application/json"):
                raise DeadLink("a web page, not a video or an image")
            size = None if response.length is None else have + response.length
            self._check_size(size or 0)
            with part.open("ab" if have else "wb") as file:
                tag.write_text(response.headers["ETag"] or response.headers["Last-Modified"] or "", "latin-1")
                for chunk in self._chunks(response, tag):
                    self._check_size(have := have + len(chunk))
                    file.write(chunk)
        whole = response.headers.get("Content-Range", "").rpartition("/")[2]
        if size not in (None, have) or (whole.isdecimal() and int(whole) != have):
            raise DeadLink("the connection closed before the end of the file", retry=True)
        if not have:
            raise DeadLink("an empty file")

    def _chunks(self, response: http.client.HTTPResponse, tag: Path) -> Iterator[bytes]:
        deadline = time.monotonic() + self.limits.timeout
        while True:
            with _as_dead_link(tag):
                chunk = response.read1(2**18)
            if not chunk:
                return
            yield chunk
            deadline += len(chunk) / MIN_BYTES_A_SECOND
            if self.stop.is_set() or time.monotonic() > deadline:
                raise DeadLink("timed out: the server is too slow", retry=True)

    def _check_size(self, size: int) -> None:
        if size > self.limits.max_bytes:
            raise DeadLink(f"larger than the limit of {self.limits.max_bytes / 2**20:g} MB")


@contextmanager
def _as_dead_link(tag: Path) -> Iterator[None]:
    try:
        yield
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == 416:  # the next attempt starts over
            tag.unlink(missing_ok=True)
        wait = error.headers.get("Retry-After", "")
        retry = error.code in _WORTH_RETRYING
        raise DeadLink(f"HTTP {error.code}", retry, int(wait) if wait.isdecimal() else 0) from None
    except Refused as refusal:
        raise DeadLink(str(refusal)) from None
    except (ValueError, http.client.InvalidURL):
        raise DeadLink("not an http or https link") from None
    except (OSError, http.client.HTTPException) as error:
        raise DeadLink(str(getattr(error, "reason", error)) or type(error).__name__, retry=True) from None
