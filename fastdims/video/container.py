"""Open a local video file, and refuse anything else."""

import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Discard, Disposition

from fastdims.errors import InputError
from fastdims.io.media import open_container
from fastdims.video.mp4 import cut_box

MAX_PIXELS = 8192 * 8192
_STILLS = Disposition.attached_pic | Disposition.timed_thumbnails


@dataclass(frozen=True)
class Source:
    """A video stream of a file. Two are equal only if the file did not change in between."""

    path: Path
    stream: int | None
    size: int
    version: tuple[int, ...]

    @classmethod
    def of(cls, path: Path, stream: int | None) -> "Source":
        """The file as it is now."""
        try:
            status = path.stat()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror.lower() if error.strerror else error}") from error
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path}: not a regular file")
        if not status.st_size:
            raise InputError(f"{path}: the file is empty")
        return cls(path, stream, status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))

    def error(self, message: str) -> InputError:
        """An error that names the file."""
        return InputError(f"{self.path}: {message}")

    def check_picture(self, height: int, width: int) -> None:
        """Refuses a picture that is too large."""
        if height * width > MAX_PIXELS:
            raise self.error(f"a picture of {width}x{height} is past the limit of {MAX_PIXELS:,} pixels")

    def open(self, hwaccel: HWAccel | None = None) -> tuple[InputContainer, av.VideoStream]:
        """The container, with every stream but the chosen one switched off."""
        container, _ = self.open_all_streams(hwaccel)
        try:
            chosen = self._choose_stream(container)
        except InputError:
            container.close()
            raise
        for stream in container.streams:
            if stream is not chosen:
                stream.discard = Discard.all
        return container, chosen

    def open_all_streams(self, hwaccel: HWAccel | None = None) -> tuple[InputContainer, int | None]:
        """The container, and how many of the file's bytes FFmpeg could open, if not all."""
        try:
            return self._open_container(hwaccel)
        except (av.FFmpegError, OSError) as error:
            if hwaccel:
                raise
            reason = "permission denied" if isinstance(error, PermissionError) else None
            raise self.error(reason or "not a video file, or one that is truncated or damaged") from error

    def _open_container(self, hwaccel: HWAccel | None) -> tuple[InputContainer, int | None]:
        try:
            return open_container(self.path, hwaccel), None
        except av.FFmpegError:
            # FFmpeg gives up on a whole fragmented MP4 if its last fragment's header is cut.
            with self.path.open("rb") as file:
                length = cut_box(file, self.size)
            if not length:
                raise
            return open_container(self.path, hwaccel, length), length

    def _choose_stream(self, container: InputContainer) -> av.VideoStream:
        videos = [stream for stream in container.streams.video if not stream.disposition & _STILLS]
        if not videos:
            raise self.error("the file has no video stream")
        if self.stream is not None:
            if not 0 <= self.stream < len(videos):
                raise self.error(f"there is no video stream {self.stream}: the file has {len(videos)}")
            videos = [videos[self.stream]]
        videos = [stream for stream in videos if stream.codec_context]
        if not videos:
            raise self.error("FFmpeg has no decoder for its video stream")
        chosen = max(videos, key=_preference)
        self.check_picture(chosen.codec_context.height, chosen.codec_context.width)
        return chosen


def _preference(stream: av.VideoStream) -> tuple[int, int]:
    return stream.disposition & Disposition.default, stream.codec_context.height * stream.codec_context.width


def format_of(container: InputContainer) -> str:
    """FFmpeg's first name for the container's format."""
    return container.format.name.partition(",")[0]


def demux(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """The stream's packets but for empty ones, which a decoder would take for the end."""
    for packet in container.demux(stream):
        if packet.size:
            yield packet
        elif packet.pos is None and packet.dts is None:
            return  # PyAV's mark of the end; past it, it trips on streams that began mid-file
