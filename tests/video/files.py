"""Small videos of the kinds that frame readers get wrong, made with PyAV's own encoders."""

import re
from fractions import Fraction

import av
import numpy as np

RATE = 25
FRAMES = 75
GOP = 20


def pictures(count=FRAMES, height=64, width=96):
    """Waves that drift, so that every frame differs and encoders use B-frames."""
    y, x = np.mgrid[:height, :width]
    for t in range(count):
        waves = [np.sin((x + 1.5 * t) / 9), np.cos((y - t) / 7), np.sin((x + y + 0.7 * t) / 13)]
        yield (128 + 100 * np.stack(waves, axis=-1)).astype(np.uint8)


def x264(parameters="", gop=GOP):
    return {"codec": "libx264", "options": {"x264-params": f"keyint={gop}:b-adapt=0:threads=1:{parameters}"}}


def x265(parameters=""):
    shared = f"keyint={GOP}:b-adapt=0:pools=none:frame-threads=1:log-level=none"
    return {"codec": "libx265", "options": {"preset": "fast", "x265-params": f"{shared}:{parameters}"}}


def other(codec, **options):
    return {
        "codec": codec,
        "options": {"g": str(GOP)} | {k.replace("_", "-"): str(v) for k, v in options.items()},
    }


def encode(
    path, images=None, *, codec="libx264", options=None, times=None, muxing=None, setup=None, **settings
):
    """`images` are RGB arrays or frames; `settings` are attributes of the encoder."""
    images = list(pictures() if images is None else images)
    frames = [av.VideoFrame.from_ndarray(i, "rgb24") if isinstance(i, np.ndarray) else i for i in images]
    with av.open(f"file:{path}", "w", container_options=muxing) as container:
        stream = container.add_stream(codec, RATE, options)
        size = {"height": frames[0].height, "width": frames[0].width, "pix_fmt": "yuv420p", "thread_count": 1}
        for name, value in (size | settings).items():
            setattr(stream.codec_context, name, value)
        if setup:
            setup(stream)
        for frame, time in zip(frames, times or range(len(frames)), strict=True):
            frame.pts, frame.time_base = time, Fraction(1, RATE)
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
    with av.open(f"file:{path}") as container:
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


def _change_parameters(path):
    """A live stream that sends new parameters once, as when its sender reconnects."""
    first = encode(path.with_name("first.flv"), pictures(30), **x264())
    second = encode(path.with_name("second.flv"), list(pictures())[30:], **x264("cabac=0"))
    path.write_bytes(first.read_bytes() + second.read_bytes()[13:])  # less its file header
    return path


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
