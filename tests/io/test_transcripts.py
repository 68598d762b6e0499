import json
from fractions import Fraction

import av
import pytest

from fastdims.errors import InputError
from fastdims.io.transcripts import Cue, by_segment, joined, plain_cues, read_subtitle_stream, read_transcript

FERRY, COAT = "The ferry leaves at noon.", "Bring a coat."
CUES = [Cue(FERRY, 1, 3), Cue(COAT, 4, 6)]
ASS = "[Script Info]\nScriptType: v4.00+\n\n[Events]\n"
TTML = '<?xml version="1.0"?>\n<tt xmlns="http://www.w3.org/ns/ttml" xmlns:p="urn:p" {}><body>{}</body></tt>'
VTT = """WEBVTT - a title

NOTE not spoken

STYLE
::cue { color: red }

opening
00:01.000 --> 00:03.000 align:start
<v Ann>The ferry <00:00:02.000><c.loud>leaves</c><00:00:02.500>
at noon.

NOTE
nor this

closing
00:04.000 --> 00:06.000
Bring a coat.
"""


def srt(*texts):
    """Cues of a second each, with no pause between them."""
    return "".join(
        f"{n}\n00:00:{n:02},000 --> 00:00:{n + 1:02},000\n{text}\n\n" for n, text in enumerate(texts, 1)
    )


SRT = (
    f"1\n00:00:01,000 --> 00:00:03,000\n<i>{FERRY}</i>\n\n2\n00:00:04,000 --> 00:00:06,000\n{{\\an8}}{COAT}\n"
)
FORMS = {
    "srt": SRT,
    "srt, double spaced": SRT.replace("\n", "\n\n"),
    "srt, no blank lines": SRT.replace("\n\n", "\n"),
    "srt, no hours": f"1\n00:01.000 --> 00:03.000\n{FERRY}\n\n2\n00:04.000 --> 00:06.000\n{COAT}\n",
    "vtt": VTT,
    "vtt, no blank line": f"WEBVTT\n00:01.000 --> 00:03.000\n{FERRY}\n\n00:04.000 --> 00:06.000\n{COAT}",
    "sbv": f"0:00:01.000,0:00:03.000\n{FERRY}\n\n0:00:04.000,0:00:06.000\n{COAT}\n",
    "ass, with drawings": ASS
    + f"Dialogue: 0,0:00:04.00,0:00:06.00,Default,,0,0,0,,{{\\p1}}m 0 0 l 9 0{{\\p0}}{COAT}\n"
    + "Dialogue: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,{\\p1}m 0 0 l 120 0 120 40 0 40{\\p0}\n"
    + "Comment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,Not spoken\n"
    + "Dialogue: 0,0:00:01.00,0:00:03.00,Default,,0,0,0,,{\\pos(1,2)}The ferry\\Nleaves at\\hnoon.\n",
    "ass, short format": ASS
    + "Format: Layer, Start, End, Style, Name, Text\n"
    + f"Dialogue: 0,0:00:01.00,0:00:03.00,Default,Ann,{FERRY}\nDialogue: 0,0:00:04.00,0:00:06.00,A,,{COAT}",
    "ttml": TTML.format(
        "", f'<div><p begin="1s" end="3s">{FERRY}</p><p begin="4s" dur="2s">{COAT}</p></div>'
    ),
    "ttml, ticks and frames": TTML.format(
        'p:tickRate="1000" p:frameRate="20"',
        f'<div><p begin="1000t" end="3000t">{FERRY}</p><div begin="00:00:03:10">'
        '<p begin="10f" end="2.5s"><span>Bring</span><br/>a coat.</p></div></div>',
    ),
    "mpl2": f"[10][30]{FERRY}\n[40][60]/Bring|a coat.",
    "microdvd": f"{{1}}{{1}}10.0\n{{10}}{{30}}{FERRY}\n{{40}}{{60}}{{y:i}}Bring|a coat.",
    "whisper's console": f"[00:00:01.000 --> 00:00:03.000]   {FERRY}\n[00:04.000 --> 00:06.000]  {COAT}\n",
    "whisper's json": json.dumps(
        {"text": f" {FERRY} {COAT}", "segments": [cue._asdict() | {"tokens": [5]} for cue in CUES]}
    ),
    "whisper.cpp": json.dumps(
        {"transcription": [{"offsets": {"from": s * 1000, "to": e * 1000}, "text": t} for t, s, e in CUES]}
    ),
    "transformers": json.dumps(
        {"text": "", "chunks": [{"timestamp": [s, e], "text": t} for t, s, e in CUES]}
    ),
    "durations": json.dumps([{"text": text, "start": start, "duration": 2.0} for text, start, _ in CUES]),
    "whisper's tsv": f"start\tend\ttext\n1000\t3000\t{FERRY}\n4000\t6000\t{COAT}\n",
    "table": f"Start;End;Text\n1;3;{FERRY}\n0:04;0:06;{COAT}\n",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_every_format_gives_the_same_cues(saved, form, encoding, newline):
    assert read_transcript(saved(FORMS[form], encoding=encoding, newline=newline)) == CUES


@pytest.mark.parametrize(
    "text",
    [
        f"0:01\n{FERRY}\n0:04\nBring\na coat.",
        f"[ar:Ann]\n[00:01.00]{FERRY}\n[00:04.00]{COAT}",
        f"00:00:01:{FERRY}\n00:00:04:Bring|a coat.",
        f"<SAMI><SYNC Start=1000><P Class=FR>Le bac<P Class=EN>{FERRY}<SYNC Start=4000><P>{COAT}</SAMI>",
    ],
    ids=["copied", "lrc", "tmp", "sami"],
)
def test_formats_that_give_only_starts(saved, text):
    assert [(cue.text, cue.start) for cue in read_transcript(saved(text))] == [(FERRY, 1), (COAT, 4)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Паром отходит в полдень.", "cp1251"),
        ("Prom odpływa w południe, weź płaszcz.", "cp1250"),
        ("여객선은 정오에 출발합니다.", "euc-kr"),
        ("渡轮将在中午准时出发。", "gbk"),
        ("Le café près du théâtre est fermé à midi.", "cp1252"),
    ],
)
def test_older_encodings(saved, text, encoding):
    assert joined(read_transcript(saved(srt(text), encoding=encoding))) == text


@pytest.mark.parametrize("header", ["", "WEBVTT\n\n"])
@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("It&#39;s salt &amp; pepper,&nbsp;&quot;now&quot; &lt;i&gt;", 'It\'s salt & pepper, "now" <i>'),
        ("Return a List<String> when a <b and c> d holds, and 3 < 5, 9 > 7 or {x}.", None),
        ('<font color="red"><B>Stop</B></font> <ruby>東<rt>とう</rt></ruby>', "Stop 東"),
        ("The answer is\n42", "The answer is 42"),
        ("From 10:00:00,000 to 11:00:00,000", None),
    ],
)
def test_only_real_markup_goes(saved, header, written, spoken):
    assert read_transcript(saved(header + srt(written))) == [Cue(spoken or written, 1, 2)]


@pytest.mark.parametrize(
    "captions",
    [
        ["the ferry\nleaves at\nnoon from", "leaves at\nnoon from\nthe pier"],
        ["<u>the</u> ferry leaves\nat noon", "the <u>ferry</u> leaves\nat noon", "from the pier"],
        [" \nthe ferry<c> leaves</c>", "the ferry leaves\n ", "the ferry leaves\nat noon from the pier"],
        ["the", "the ferry", "the ferry leaves\nat", "the ferry leaves\nat noon from the pier"],
    ],
    ids=["roll-up", "highlighted", "automatic", "word by word"],
)
def test_rolling_captions_give_each_line_once(saved, captions):
    assert joined(read_transcript(saved(srt(*captions)))) == "the ferry leaves at noon from the pier"


def test_a_line_that_is_said_again_after_a_pause_is_kept(saved):
    assert joined(read_transcript(saved(SRT.replace(FERRY, COAT)))) == f"{COAT} {COAT}"


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (SRT.replace("00:00:04,000", "00:00:xx,000"), "a.srt", "line 6 does not give two valid times"),
        (FORMS["sbv"].replace("04.000", "04.x00"), "a.sbv", "line 4 does not give two valid times"),
        (FORMS["ttml"][:-9], "a.ttml", "damaged"),
        ("no cues here", "a.srt", r"a\.srt: holds no subtitles"),
        ("Scenarist_SCC V1.0\n\n00:00:01:00\t9420", "a.txt", "SCC"),
        ('<?xml version="1.0"?><notes>Hello</notes>', "a.xml", "XML"),
        ('{"results": {"channels": []}}', "a.txt", "rows with start, end and text"),
        (r"{\rtf1\ansi Hello}", "a.txt", "RTF"),
    ],
)
def test_nothing_is_dropped_or_read_as_speech_silently(saved, text, name, message):
    with pytest.raises(InputError, match=message):
        read_transcript(saved(text, name))


@pytest.mark.parametrize("text", ["It is 10:30.\nWe\nstart.", "[Music] so we chop", "10:30 is late, I said"])
def test_plain_text_is_read_as_it_is(saved, text):
    assert read_transcript(saved(text)) == [Cue(word) for word in text.split()]


@pytest.mark.parametrize("text", [SRT, VTT, f"{FERRY}\n\n{COAT}"], ids=["srt", "vtt", "plain"])
def test_a_million_blank_lines_change_nothing(saved, text):
    """At this size, work that grows with the square of the lines would never end."""
    assert joined(read_transcript(saved(text.replace("\n\n", "\n" * 10**6, 1)))) == f"{FERRY} {COAT}"


def write_track(path, subtitles):
    with av.open(str(path), "w") as container, av.open(str(subtitles)) as source:
        video = container.add_stream("mpeg4", 1, width=16, height=16)
        track = container.add_stream_from_template(source.streams.subtitles[0], opaque=True)
        frame = av.VideoFrame(16, 16, "yuv420p")
        frame.pts, frame.time_base = 0, Fraction(1)
        container.mux([*video.encode(frame), *video.encode()])
        for packet in source.demux():
            if packet.size:
                packet.stream = track
                container.mux(packet)
    return path


@pytest.mark.parametrize(
    ("form", "name"), [("srt", "a.srt"), ("vtt", "a.vtt"), ("ass, with drawings", "a.ass")]
)
def test_tracks_inside_a_video(saved, tmp_path, form, name):
    assert read_subtitle_stream(write_track(tmp_path / "a.mkv", saved(FORMS[form], name))) == CUES


def test_a_webvtt_track_as_mkvmerge_stores_it(saved, tmp_path):
    """Its packets are the bare text, as SubRip's are. Only the codec's name differs."""
    video = write_track(tmp_path / "a.mkv", saved(SRT, "a.srt"))
    data = video.read_bytes()
    # The longer name takes the three bytes of the track's default flag, so that no size changes.
    flag = data.rindex(b"\x88\x81\x00", 0, data.index(b"S_TEXT/UTF8"))
    data = data[:flag] + data[flag + 3 :]
    video.write_bytes(data.replace(b"\x8bS_TEXT/UTF8", b"\x8eS_TEXT/WEBVTT\0"))
    assert b"S_TEXT/WEBVTT" in video.read_bytes()
    assert read_subtitle_stream(video) == CUES


def test_every_sentence_goes_whole_to_one_segment():
    segments = [(2, 4), (6, 8)]
    assert by_segment([Cue("a.", 0), Cue("b", 3), Cue("c.", 5), Cue("d", 99)], segments) == ["a.", "b c. d"]
    assert by_segment(plain_cues("so we chop. then we fry."), segments) == ["so we chop.", "then we fry."]
    unpunctuated = by_segment(plain_cues("word " * 204), segments)
    assert [len(part.split()) for part in unpunctuated] == [102, 102]
