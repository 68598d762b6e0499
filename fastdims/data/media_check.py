"""Whether a downloaded file is a whole video or image, whatever its server said of it."""

from pathlib import Path

import av
from av.container import InputContainer
from PIL import Image

from fastdims.io.media import IMAGE_FORMATS, open_container

_END_TOLERANCE = 0.25  # seconds between the last packet's end and the stated duration
_TRANSPORT_PACKET_SIZES = (188, 192)


def media_fault(path: Path, *, is_video: bool, length_was_stated: bool = True) -> str:
    """Looks for a reason not to keep a download.

    Args:
        path: The file.
        is_video: Whether its link was given as a video, and not as an image.
        length_was_stated: If the server stated none, a broken transfer looks like a finished one, so the
            file is read to its end.

    Returns:
        The reason, or "" if there is none.

    Example:
        >>> media_fault(Path("error-page.mp4"), is_video=True)  # doctest: +SKIP
        'not a whole video'
    """
    if is_video:
        return "" if _is_video(path, read_to_end=not length_was_stated) else "not a whole video"
    return "" if _is_image(path, read_to_end=not length_was_stated) else "not a whole image"


def _is_image(path: Path, read_to_end: bool) -> bool:
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            if read_to_end:
                image.load()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False
    return True


def _is_video(path: Path, read_to_end: bool) -> bool:
    try:
        with open_container(path) as container:
            return bool(container.streams.video) and (not read_to_end or _reaches_its_end(container))
    except av.FFmpegError:
        return False


def _reaches_its_end(container: InputContainer) -> bool:
    """Compares the packets with what the container's header promises."""
    if container.format.name == "mpegts":  # which has no header
        return any((container.size or 0) % size == 0 for size in _TRANSPORT_PACKET_SIZES)
    video, frames, end = container.streams.video[0], 0, 0.0
    for packet in container.demux():
        if packet.is_corrupt:
            return False
        frames += packet.stream_index == video.index and packet.size > 0
        if (time := packet.pts if packet.pts is not None else packet.dts) is not None and packet.time_base:
            end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
    if frames and frames == video.frames:
        return True
    return frames > 0 and end >= (container.duration or 0) / av.time_base - _END_TOLERANCE
