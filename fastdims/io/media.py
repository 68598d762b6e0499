"""Opens media files in the formats that fastdims reads, and in no others. This needs no torch."""

from pathlib import Path

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""As Pillow names them."""

# Self-contained formats only: a playlist names other files and addresses, and FFmpeg would also draw
# a text file as a video. The audio formats are here so that an error can say what the file is.
_CONTAINER_FORMATS = (
    "mov,matroska,mpegts,mpeg,avi,flv,asf,ogg,mxf,rm,dv,wtv,nut,gif,ivf,yuv4mpegpipe,"
    "h264,hevc,m4v,mpegvideo,obu,mp3,wav,flac,aac"
)
_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": _CONTAINER_FORMATS,
    "codec_whitelist": "none",  # or merely opening a file decodes some frames of every stream
}


def open_container(
    path: Path | str, hwaccel: HWAccel | None = None, length: int | None = None
) -> InputContainer:
    """Opens a local video or audio file, which cannot lead FFmpeg to any other file or address.

    Args:
        path: The file.
        hwaccel: The hardware that decodes its video, if any.
        length: Read only this many bytes of the file.

    Returns:
        The open container. A file that is not in one of the formats raises `av.FFmpegError`.

    Example:
        >>> with open_container("talk.mkv") as container:  # doctest: +SKIP
        ...     tracks = container.streams.subtitles
    """
    if length:
        options = _OPTIONS | {"protocol_whitelist": "subfile,file"}
        return av.open(
            f"subfile,,start,0,end,{length},,:file:{path}", container_options=options, hwaccel=hwaccel
        )
    return av.open(f"file:{path}", container_options=_OPTIONS, hwaccel=hwaccel)


def clock_origin(container: InputContainer) -> float:
    """Finds the stamp from which a video's times are counted: that of its first picture.

    Args:
        container: An open file. If it has no pictures, its own start is taken.

    Returns:
        The stamp, in seconds.

    Example:
        >>> seconds = frame.time - clock_origin(container)  # doctest: +SKIP
    """
    starts = [
        float(stream.start_time * stream.time_base)
        for stream in container.streams.video
        if stream.start_time is not None and stream.time_base
        if not stream.disposition & av.stream.Disposition.attached_pic
    ]
    return min(starts, default=(container.start_time or 0) / av.time_base)
