"""Opens media files in the formats that fastdims reads, and in no others. This needs no torch."""

from contextlib import suppress
from itertools import dropwhile, islice, takewhile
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
_REORDERED = 16  # packets, among which is the picture that is shown first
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

    The streams' own start times will not do. With no decoder, FFmpeg often copies them from another stream.

    Args:
        container: A file that has just been opened, of which this reads the first packets. If it has no
            pictures, its own start is taken.

    Returns:
        The stamp, in seconds.

    Example:
        >>> with open_container("talk.mkv") as container:  # doctest: +SKIP
        ...     origin = clock_origin(container)
    """
    stills = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails
    videos = [stream for stream in container.streams.video if not stream.disposition & stills]
    stamps = []
    with suppress(av.FFmpegError):
        packets = takewhile(lambda packet: packet.size, container.demux(videos[0])) if videos else iter(())
        decodable = dropwhile(lambda packet: not packet.is_keyframe, packets)
        for packet in islice((packet for packet in decodable if not packet.is_discard), _REORDERED):
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                stamps.append(float(stamp * packet.time_base))
    return min(stamps, default=(container.start_time or 0) / av.time_base)
