"""Whether a file stops before its container says it should. FFmpeg mostly takes that for a plain end."""

import struct
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from fastdims.video.container import Source
from fastdims.video.mp4 import cut_box

_ASF_PROPERTIES = b"\xa1\xdc\xab\x8c"  # how the GUID begins
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_MXF_PARTITION = bytes.fromhex("060e2b34020501010d0102010102")
_TRANSPORT_PACKET_SIZES = (188, 192, 204)
_TRANSPORT_SYNC = 0x47
_MAX_OGG_PAGE = 65307
_MAX_TAIL = 2**20  # bytes searched for a stream's last transport packet


class LastPacket(NamedTuple):
    """Where the video's last packet lies, and the stream's number in its container."""

    position: int
    size: int
    stream_id: int


class Ending(NamedTuple):
    """How a file ends."""

    early: bool
    last_packet_whole: bool  # if not known to be, only decoding it can tell


class _File(NamedTuple):
    handle: BinaryIO
    size: int

    def read(self, offset: int, count: int) -> bytes:
        self.handle.seek(max(offset, 0))
        return self.handle.read(count)


def inspect_ending(source: Source, container_format: str, last: LastPacket) -> Ending:
    """What the container's own structure says of the file's end."""
    with source.path.open("rb") as handle:
        file = _File(handle, source.size)
        if container_format == "mpegts":
            return _transport_stream(file, last)
        # Each check gives True for a file that is cut, False for a whole one, and None if it cannot tell.
        early = _CHECKS[container_format](file, last) if container_format in _CHECKS else None
        return Ending(
            bool(early), last_packet_whole=early is False or container_format in _STATE_PACKET_SIZES
        )


def _mp4(file: _File, last: LastPacket) -> bool:
    return cut_box(file.handle, file.size) is not None


def _ebml_length(first_byte: bytes) -> int:
    return 9 - int.from_bytes(first_byte).bit_length()


def _ebml_element(file: _File, offset: int) -> tuple[int, int | None]:
    """Where an element's contents begin, and their size, which a live recording leaves unknown."""
    offset += _ebml_length(file.read(offset, 1))
    length = _ebml_length(file.read(offset, 1))
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(file.read(offset, length)) & unknown
    return offset + length, None if size == unknown else size


def _matroska(file: _File, last: LastPacket) -> bool:
    offset = file.read(0, 1024).find(_MATROSKA_SEGMENT)
    if offset < 0:
        return False
    start, size = _ebml_element(file, offset)
    if size is not None:
        return start + size > file.size
    # A block holds its track's number, two bytes of time and one of flags before the packet.
    offset = last.position + _ebml_length(file.read(last.position, 1)) + 3 + last.size
    while 0 <= offset < file.size:
        start, size = _ebml_element(file, offset)
        offset = start + (size or 0)
    return offset > file.size


def _avi(file: _File, last: LastPacket) -> bool:
    offset = 0
    while (header := file.read(offset, 8)).startswith(b"RIFF"):  # a long file has several
        size = int.from_bytes(header[4:], "little")
        if size in (0, 2**32 - 1):  # written to a pipe
            return False
        offset += 8 + size
    return offset > file.size


def _flv(file: _File, last: LastPacket) -> bool:
    declared = file.read(0, 1024).partition(b"\x08filesize\x00")[2][:8]
    if len(declared) == 8 and struct.unpack(">d", declared)[0] > file.size:
        return True
    # Each tag is followed by its size, of which 11 bytes are its header.
    tag_size = int.from_bytes(file.read(file.size - 4, 4))
    return int.from_bytes(file.read(file.size - tag_size - 3, 3)) + 11 != tag_size


def _asf(file: _File, last: LastPacket) -> bool | None:
    declared = int.from_bytes(file.read(0, 1024).partition(_ASF_PROPERTIES)[2][36:44], "little")
    return None if declared < file.size else declared > file.size  # a live recording declares none


def _dv(file: _File, last: LastPacket) -> bool:
    return file.size % last.size != 0


def _gif(file: _File, last: LastPacket) -> bool:
    return not file.read(file.size - 64, 64).rstrip(b"\0\r\n").endswith(b"\0;")


def _ogg(file: _File, last: LastPacket) -> bool:
    page = file.read(file.size - _MAX_OGG_PAGE, _MAX_OGG_PAGE).rpartition(b"OggS")[2]
    if len(page) < 23:
        return True
    closes_stream, segments = page[1] & 4, page[22]
    return not closes_stream or len(page) < 23 + segments + sum(page[23 : 23 + segments])


def _mxf(file: _File, last: LastPacket) -> bool:
    _, found, pack = file.read(0, 2**16).partition(_MXF_PARTITION)
    if not found or len(pack) < 48:
        return False
    fields = 3 + (pack[2] & 0x7F if pack[2] & 0x80 else 0)  # past the key and its BER length
    footer = int.from_bytes(pack[fields + 24 : fields + 32])
    if footer:
        return footer >= file.size
    index_size = int.from_bytes(file.read(file.size - 4, 4))  # a live recording ends with its index
    return not file.read(file.size - index_size, 16).startswith(_MXF_PARTITION[:-1])


def _nut(file: _File, last: LastPacket) -> bool:
    index_size = int.from_bytes(file.read(file.size - 12, 8))
    return index_size > file.size or file.read(file.size - index_size, 2) != b"NX"


def _program_stream(file: _File, last: LastPacket) -> bool | None:
    """Walks the packs and packets that follow the video's last (H.222.0, 2.5.3)."""
    offset = last.position
    while (header := file.read(offset, 14)).startswith(b"\0\0\1") and header[3:4] != b"\xb9":
        if header[3:4] != b"\xba":
            offset += 6 + int.from_bytes(header[4:6])
        else:  # a pack's header, which is longer in MPEG-2
            offset += 14 + (header[-1] & 7) if header[4:5] >= b"\x40" else 12
    is_cut = offset > file.size or 0 < file.size - offset < 4
    return True if is_cut else None  # one that stops between its packs looks whole


def _ends_past(header_size: int) -> Callable[[_File, LastPacket], bool]:
    """For a format that holds nothing but frames, each with a header."""
    return lambda file, last: last.position + header_size + last.size < file.size


def _transport_stream(file: _File, last: LastPacket) -> Ending:
    early = all(file.size % unit and (file.size - last.position) % unit for unit in _TRANSPORT_PACKET_SIZES)
    # A picture's last transport packet is filled up with an adaptation field, unless it happens to be full.
    tail = file.read(last.position, _MAX_TAIL)
    for unit in _TRANSPORT_PACKET_SIZES:
        sync = 4 if unit == 192 else 0  # after a time code
        if set(tail[sync::unit]) != {_TRANSPORT_SYNC} or len(tail) == _MAX_TAIL:
            continue
        for offset in reversed(range(sync, len(tail) - 2, unit)):
            packet = tail[offset : offset + 188]
            if int.from_bytes(packet[1:3]) & 0x1FFF == last.stream_id:
                # With no flag set, the field can only be filling, and not a clock reference.
                filled = len(packet) == 188 and packet[3] & 0x20 and not (packet[4] and packet[5])
                return Ending(early, bool(filled))
    return Ending(early, last_packet_whole=False)


_CHECKS: dict[str, Callable[[_File, LastPacket], bool | None]] = {
    "mov": _mp4,
    "matroska": _matroska,
    "avi": _avi,
    "flv": _flv,
    "asf": _asf,
    "dv": _dv,
    "gif": _gif,
    "ogg": _ogg,
    "mxf": _mxf,
    "nut": _nut,
    "mpeg": _program_stream,
    "ivf": _ends_past(12),
    "yuv4mpegpipe": _ends_past(6),
}
# FFmpeg drops a packet of these that is cut short, or marks it as corrupt.
_STATE_PACKET_SIZES = ("mov", "matroska", "avi", "flv", "ivf", "yuv4mpegpipe")
