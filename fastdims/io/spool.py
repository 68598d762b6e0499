"""Bytes and open files as temporary files, since a video is opened several times and from several threads."""

import io
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import BinaryIO

from fastdims.errors import InputError

MAX_BYTES = 64 * 2**30
_CHUNK = 2**20


class Spool:
    """A private copy on the disk, which is deleted once nothing refers to this object.

    Args:
        source: The bytes, or a file that is open in binary mode. One that can seek is read from its start.
        name: What the copy is called, in messages too.

    Example:
        >>> spool = Spool(b"...", "video")
        >>> spool.path.read_bytes()
        b'...'
    """

    def __init__(self, source: bytes | bytearray | memoryview | BinaryIO, name: str) -> None:
        folder = tempfile.mkdtemp(prefix="fastdims-")
        delete = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.path = Path(folder, name)
        try:
            self._fill(io.BytesIO(source) if isinstance(source, bytes | bytearray | memoryview) else source)
        except BaseException:
            delete()
            raise

    def keep_for(self, reader: object) -> None:
        """Keeps the file for as long as `reader` exists."""
        weakref.finalize(reader, lambda _: None, self)

    def without_path(self, message: str) -> str:
        """A message about the file, without the temporary path that its reader has never seen."""
        return message.replace(str(self.path), f"the {self.path.name}")

    def _fill(self, source: BinaryIO) -> None:
        if not isinstance(source.read(0), bytes):
            raise InputError(f"the {self.path.name}'s file must be open in binary mode, 'rb'")
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)
        with self.path.open("wb") as file:
            while chunk := source.read(_CHUNK):
                if file.tell() + len(chunk) > MAX_BYTES:
                    raise InputError(f"the {self.path.name} is over the limit of {MAX_BYTES >> 30} GB")
                file.write(chunk)
