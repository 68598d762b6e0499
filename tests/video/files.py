"""Small videos of the kinds that frame readers get wrong, made with PyAV's own encoders."""

import re
import struct
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np

RATE = 25
FRAMES = 75
GOP = 20
LOSSLESS = {"options": {"qp": "0"}}


def pictures(count=FRAMES, height=64, width=96):
    """Waves that drift, so that every frame differs and encoders use B-frames."""
    y, x = np.mgrid[:height, :width]
    for t in range(count):
        waves = [np.sin((x + 1.5 * t) / 9), np.cos((y - t) / 7), np.sin((x + y + 0.7 * t) / 13)]
        yield (128 + 100 * np.stack(waves, axis=-1)).astype(np.uint8)


def scene(seed, height=72, width=128):
    """Coloured blocks with sharp edges, float [H, W, 3]."""
    blocks = np.random.default_rng(seed).uniform(30, 240, (4, 7, 3))
    return blocks[np.arange(height) * 4 // height][:, np.arange(width) * 7 // width]


def moon(x, y=90, radius=14):
    """A bright disc on black, 320x180."""
    rows, columns = np.mgrid[:180, :320]
    return (np.hypot(columns - x, rows - y) < radius)[..., None] * np.array([255.0, 232, 160])


def x264(parameters="", gop=GOP):
    """Without its assembly, so that the bytes do not depend on the processor."""
    return {
        "codec": "libx264",
        "options": {"x264-params": f"keyint={gop}:b-adapt=0:threads=1:asm=0:{parameters}"},
    }


def x265(parameters=""):
    shared = f"keyint={GOP}:b-adapt=0:pools=none:frame-threads=1:log-level=none"
    return {"codec": "libx265", "options": {"preset": "fast", "x265-params": f"{shared}:{parameters}"}}


def other(codec, **options):
    return {
        "codec": codec,
        "options": {"g": str(GOP)} | {k.replace("_", "-"): str(v) for k, v in options.items()},
    }


def _as_frame(image):
    if not isinstance(image, np.ndarray):
        return image
    return av.VideoFrame.from_ndarray(
        image.round().astype(np.uint8), "rgba" if image.shape[2] == 4 else "rgb24"
    )


def encode(
    path,
    images=None,
    *,
    codec="libx264",
    options=None,
    times=None,
    muxing=None,
    setup=None,
    rate=RATE,
    format=None,
    **settings,
):
    """`images` are RGB arrays or frames; `settings` are attributes of the encoder."""
    images = list(pictures() if images is None else images)
    frames = [_as_frame(image) for image in images]
    with av.open(f"file:{path}", "w", format, container_options=muxing) as container:
        stream = container.add_stream(codec, rate, options)
        size = {"height": frames[0].height, "width": frames[0].width, "pix_fmt": "yuv420p", "thread_count": 1}
        for name, value in (size | settings).items():
            setattr(stream.codec_context, name, value)
        if setup:
            setup(stream)
        for frame, time in zip(frames, times or range(len(frames)), strict=True):
            frame.pts, frame.time_base = time, Fraction(1, rate)
        container.start_encoding()
        packets = [packet for frame in [*frames, None] for packet in stream.encode(frame)]
        if codec == "libx265":  # with temporal layers it gives decode times that come too late
            for number, packet in enumerate(packets):
                packet.dts = number - 4
        container.mux(packets)
    return path


def remux(source, path, edit=lambda packets: packets, muxing=None):
    with av.open(source) as reading, av.open(path, "w", container_options=muxing) as writing:
        stream = writing.add_stream_from_template(reading.streams.video[0])
        for packet in edit([packet for packet in reading.demux(video=0) if packet.size]):
            packet.stream = stream
            writing.mux(packet)
    return path


def sequential(path, stream=0):
    """The oracle: every frame as [3, H, W], by the plain loop."""
    frames = []
    with av.open(f"file:{path}") as container, suppress(av.InvalidDataError):  # at the end of a cut file
        for packet in container.demux(video=stream):
            try:
                frames += packet.decode()
            except av.InvalidDataError:
                continue  # as a player does at the start of a stream that was cut
    return [frame.to_ndarray(format="rgb24", threads=1).transpose(2, 0, 1) for frame in frames]


def _edited(edit, source_suffix=".mp4", **encoding):
    return lambda path: remux(encode(path.with_name(f"source{source_suffix}"), **encoding), path, edit)


def _encoded(**encoding):
    return lambda path: encode(path, **encoding)


def _trim(packets, frames=7):
    """Times before zero become an edit list."""
    for packet in packets:
        shift = int(Fraction(frames, RATE) / packet.time_base)
        packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
    return packets


def _forget_display_times(packets):
    for packet, time in zip(packets, sorted(packet.pts for packet in packets), strict=True):
        packet.pts = packet.dts = time
    return packets


def _from_second_keyframe(packets):
    return packets[[number for number, packet in enumerate(packets) if packet.is_keyframe][1] :]


def _call_all_keyframes(packets):
    for packet in packets:
        packet.is_keyframe = True
    return packets


def with_bytes(packet, data):
    changed = av.Packet(len(data))
    changed.update(data)
    changed.pts, changed.dts, changed.time_base = packet.pts, packet.dts, packet.time_base
    changed.is_keyframe = packet.is_keyframe
    return changed


def _hide_vp8_frames(packets):
    for number in (5, 33):
        data = bytes(packets[number])
        packets[number] = with_bytes(packets[number], bytes([data[0] & ~0x10]) + data[1:])
    return packets


def _join(path, **second):
    """Two recordings end to end, as `cat` leaves them: the clock starts again."""
    parts = [
        encode(path.with_name("first.ts"), pictures(40), **x264()),
        encode(path.with_name("second.ts"), list(pictures(**second))[40:], **x264()),
    ]
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def _join_mid_stream(path):
    data = encode(path, **x265()).read_bytes()
    path.write_bytes(data + data[len(data) // 188 // 3 * 188 :])
    return path


def _new_palettes(path):
    shades = np.random.default_rng(0).integers(256, size=(3, 256, 4), dtype=np.uint8)
    shades[..., 0] = 255
    frames = [
        av.VideoFrame.from_ndarray((picture[..., 0].copy(), shades[number // 10]), "pal8")
        for number, picture in enumerate(pictures(30))
    ]
    return encode(path, frames, codec="rawvideo", pix_fmt="pal8")


def _change_parameters(path):
    """A live stream that sends new parameters once, as when its sender reconnects."""
    first = encode(path.with_name("first.flv"), pictures(30), **x264())
    second = encode(path.with_name("second.flv"), list(pictures())[30:], **x264("cabac=0"))
    path.write_bytes(first.read_bytes() + second.read_bytes()[13:])  # less its file header
    return path


def filtered(source, path, description):
    """A copy whose packets went through a bitstream filter, and through no other."""
    with av.open(source) as reading, av.open(path, "w", container_options={"fflags": "-autobsf"}) as writing:
        stream = writing.add_stream_from_template(reading.streams.video[0], opaque=True)
        stream.time_base = reading.streams.video[0].time_base
        bitstream = av.BitStreamFilterContext(description, reading.streams.video[0], stream)
        last = None
        for original in reading.demux(video=0):
            for packet in bitstream.filter(original if original.size else None):
                if path.suffix == ".mp4" and last is not None and packet.dts <= last:
                    packet.pts = packet.dts = last + 1
                last, packet.stream = packet.dts, stream
                writing.mux(packet)
    return path


def _hidden_vp9_frames(path):
    """Frames that are only references, each in a packet of its own. libvpx makes them in two passes."""
    options = other("libvpx-vp9", cpu_used=4, auto_alt_ref=1, lag_in_frames=16, b="100k", g=30)
    first = av.CodecContext.create("libvpx-vp9", "w")
    first.height, first.width, first.pix_fmt, first.time_base = 64, 96, "yuv420p", Fraction(1, RATE)
    first.options = options["options"] | {"flags": "+pass1"}
    for frame in [*map(_as_frame, pictures()), None]:
        first.encode(frame)
    options["options"]["flags"] = "+pass2"
    source = encode(path.with_name("source.webm"), **options, stats_in=first.stats_out)
    return filtered(source, path, "vp9_superframe_split")


def _hidden_av1_frames(path):
    source = encode(path.with_name("source.mkv"), **other("libsvtav1", preset=11))
    return filtered(source, path, "av1_frame_split")


def _headers_sent_once(suffix, is_header, first, second):
    """Two encodings end to end, whose headers are sent only when they change."""

    def make(path):
        stream, images = b"", list(pictures(100))
        for part, encoding in ((images[:40], first), (images[40:], second)):
            data, sent = encode(path.with_name(f"part{suffix}"), part, **encoding).read_bytes(), set()
            for unit in re.split(rb"\x00\x00\x01", data)[1:]:
                if unit.rstrip(b"\0") not in sent:
                    stream += b"\0\0\1" + unit
                if is_header(unit):
                    sent.add(unit.rstrip(b"\0"))
        raw = path.with_suffix(suffix)
        raw.write_bytes(stream)
        return raw if path == raw else remux(raw, path, _number_packets)

    return make


def _number_packets(packets):
    for number, packet in enumerate(packets):
        packet.time_base, packet.pts, packet.dts, packet.duration = Fraction(1, RATE), number, number, 1
    return packets


_new_h264_parameters = _headers_sent_once(
    ".h264", lambda unit: unit[0] & 31 in (7, 8), x264("bframes=0"), x264("bframes=0:cqm=jvt")
)
_new_hevc_parameters = _headers_sent_once(
    ".hevc",
    lambda unit: unit[0] >> 1 in (32, 33, 34),
    x265("bframes=0:open-gop=0"),
    x265("bframes=0:open-gop=0:cbqpoffs=6:scaling-list=default"),
)
_new_mpeg4_parameters = _headers_sent_once(
    ".m4v",
    lambda unit: unit[0] not in (0xB3, 0xB6),
    other("mpeg4") | {"format": "m4v"},
    {"codec": "mpeg4", "options": {"g": str(GOP), "mpeg_quant": "1"}, "format": "m4v"},
)


def _add_packets_with_no_picture(packets):
    delimiter = b"\0\0\0\2\x09\xf0"
    for number in (33, 5):
        extra = with_bytes(packets[number], delimiter)
        extra.pts, extra.dts, extra.is_keyframe = extra.pts + 1, extra.dts + 1, False
        packets.insert(number + 1, extra)
    return packets


def _old_encoder(path):
    """The first packet names an old x264, whose lossless frames FFmpeg then decodes another way."""
    data = encode(path, options={"qp": "0", "g": str(GOP)}).read_bytes()
    path.write_bytes(re.sub(rb"x264 - core \d{3}", b"x264 - core 148", data))
    return path


def _cut_mid_stream(**encoding):
    def make(path):
        data = encode(path, **encoding).read_bytes()
        path.write_bytes(data[len(data) // 188 // 7 * 188 :])
        return path

    return make


def with_box(path, name, contents, **encoding):
    """An MP4 with one more box in its sample description."""
    data = bytearray(encode(path, **encoding).read_bytes())
    box = struct.pack(">I4s", 8 + len(contents), name) + contents
    movie = data.rindex(b"moov")
    parents = [
        data.index(parent, movie) - 4 for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")
    ]
    entry = parents[-1] + 16
    end = entry + int.from_bytes(data[entry : entry + 4])
    for offset in (*parents, entry):
        data[offset : offset + 4] = (int.from_bytes(data[offset : offset + 4]) + len(box)).to_bytes(4)
    path.write_bytes(data[:end] + box + data[end:])
    return path


def with_crop(path, top, bottom, left, right, **encoding):
    """A video of 96x64 whose container crops it: by a clean aperture, or in Matroska by its copy."""
    width, height = 96 - left - right, 64 - top - bottom
    aperture = struct.pack(">8i", width, 1, height, 1, left - right, 2, top - bottom, 2)
    source = with_box(path.with_suffix(".mov"), b"clap", aperture, **encoding)
    return source if source == path else remux(source, path)


def resolution_change(path):
    return _join(path, height=96, width=96)


VARIABLE_TIMES = [*range(40), *range(40, 180, 4)]

AWKWARD = {
    "plain.mp4": _encoded(**x264()),
    "no_b_frames.mp4": _encoded(**x264("bframes=0")),
    "variable_rate.mp4": _encoded(**x264(), times=VARIABLE_TIMES),
    "header_first.mp4": _encoded(**x264(), muxing={"movflags": "faststart"}),
    "fragmented.mp4": _encoded(**x264(), muxing={"movflags": "frag_keyframe+empty_moov"}),
    "edit_list.mp4": _edited(_trim, **x264()),
    "edit_list_past_a_keyframe.mp4": _edited(lambda packets: _trim(packets, 47), **x264()),
    "times_in_decode_order.mp4": _edited(_forget_display_times, **x264()),
    "false_keyframes.mkv": _edited(_call_all_keyframes, **x265()),
    "open_gop.mp4": _encoded(**x264("open-gop=1", gop=18)),
    "open_gop_cut.mkv": _edited(_from_second_keyframe, **x264("open-gop=1", gop=18)),
    "open_gop.avi": _encoded(**x264("open-gop=1", gop=18)),
    "intra_refresh.mp4": _encoded(**x264("intra-refresh=1")),
    "old_encoder.mp4": _old_encoder,
    "interlaced.ts": _encoded(**x264("tff=1")),
    "h264.mkv": _encoded(**x264()),
    "h264.ts": _encoded(**x264()),
    "h264.m2ts": _encoded(**x264()),
    "h264.flv": _encoded(**x264()),
    "h264.avi": _encoded(**x264()),
    "h264.h264": _encoded(**x264()),
    "h264_444.mp4": _encoded(**x264(), pix_fmt="yuv444p"),
    "h264_cut.ts": _cut_mid_stream(**x264()),
    "new_parameters.flv": _change_parameters,
    **{f"new_parameters.{suffix}": _new_h264_parameters for suffix in ("h264", "mp4", "mkv", "ts")},
    **{f"new_hevc_parameters.{suffix}": _new_hevc_parameters for suffix in ("hevc", "mp4", "ts")},
    "new_mpeg4_parameters.m4v": _new_mpeg4_parameters,
    "packets_with_no_picture.mp4": _edited(_add_packets_with_no_picture, **x264("bframes=0")),
    "vp9_hidden_frames.webm": _hidden_vp9_frames,
    "vp9_hidden_frames.mp4": _hidden_vp9_frames,
    "av1_hidden_frames.mkv": _hidden_av1_frames,
    "new_palettes.avi": _new_palettes,
    "hevc_joined_mid_stream.ts": _join_mid_stream,
    "joined.ts": _join,
    "hevc.mp4": _encoded(**x265()),
    "hevc.ts": _encoded(**x265()),
    "hevc_cut.ts": _cut_mid_stream(**x265()),
    "hevc_open_gop_cut.mkv": _edited(_from_second_keyframe, **x265("bframes=6")),
    "hevc_2_layers.mp4": _encoded(**x265("temporal-layers=2")),
    "hevc_4_layers.mp4": _encoded(**x265("temporal-layers=4")),
    "hevc_4_layers.ts": _encoded(**x265("temporal-layers=4")),
    "hevc_10_bits.mp4": _encoded(**x265(), pix_fmt="yuv420p10le", colorspace=9),
    "mpeg4_b_frames.avi": _encoded(**other("mpeg4", bf=2)),
    "mpeg4_b_frames.mp4": _encoded(**other("mpeg4", bf=2)),
    "mpeg2.mpg": _encoded(**other("mpeg2video", bf=2)),
    "mpeg2_cut.ts": _cut_mid_stream(**other("mpeg2video", bf=2)),
    "vp8_hidden_frames.webm": _edited(_hide_vp8_frames, ".webm", **other("libvpx", deadline="realtime")),
    "vp9_odd_size.webm": lambda path: encode(
        path, pictures(height=63, width=97), **other("libvpx-vp9", cpu_used=8)
    ),
    "av1.mp4": _encoded(**other("libsvtav1", preset=11)),
    "wmv2.wmv": _encoded(**other("wmv2")),
    "mjpeg.avi": _encoded(codec="mjpeg", pix_fmt="yuvj422p"),
    "prores.mov": _encoded(codec="prores", pix_fmt="yuv422p10le"),
    "animation.gif": _encoded(codec="gif", pix_fmt="rgb8"),
    "one_frame.mp4": lambda path: encode(path, pictures(1)),
}
