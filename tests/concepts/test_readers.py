import json

import numpy as np
import pytest
from PIL import Image

from fastdims.concepts import (
    Cue,
    detect_shots,
    read_concepts,
    read_dataset,
    read_segments,
    read_subtitle_stream,
    read_transcript,
)
from fastdims.errors import InputError
from fastdims.io.segments import segments_option
from fastdims.io.transcripts import by_segment, joined, plain_cues
from tests.concepts.corpus import SAID
from tests.pretrained.tiny import scene, write_video

SRT = "1\n00:00:01,000 --> 00:00:03,000\n<i>Café &\nbar</i>\n\n2\n00:01:00,000 --> 00:01:02,000\n{\\an8}42\n"
VTT = """WEBVTT - a title

NOTE not spoken

STYLE
::cue { color: red }

opening
00:01.000 --> 00:03.000 align:start
<v Ann>Café <00:00:02.000><c>&amp;</c>
bar

closing
01:00.000 --> 01:02.000
42
"""


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file.txt", encoding="utf-8", newline="\n"):
        (tmp_path / name).write_text(text, encoding, newline=newline)
        return tmp_path / name

    return save


@pytest.mark.parametrize("text", [SRT, VTT], ids=["srt", "vtt"])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_subtitles_give_the_words_alone(saved, text, encoding, newline):
    assert read_transcript(saved(text, encoding=encoding, newline=newline)) == [("Café & bar", 2), ("42", 61)]


def test_rolling_captions_give_each_line_once(saved):
    cues = [
        ("00.000", "02.000", " \none<c> two</c>"),
        ("02.000", "02.010", "one two\n "),
        ("02.010", "04.000", "one two\nthree"),
        ("09.000", "10.000", "three"),
    ]
    text = "WEBVTT\n\n" + "".join(f"00:00:{start} --> 00:00:{end}\n{lines}\n\n" for start, end, lines in cues)
    assert [cue.text for cue in read_transcript(saved(text))] == ["one two", "three", "three"]


@pytest.mark.parametrize(
    "text", [SRT.replace("00:01:00,000", "00:01:xx,000"), VTT.replace("01:00.000", "01:00,000")]
)
def test_a_cue_is_never_dropped_silently(saved, text):
    with pytest.raises(InputError, match="only 1 of its 2 cues"):
        read_transcript(saved(text))


def test_plain_text_and_streams(saved, subtitled, corpus):
    assert joined(read_transcript(saved("It is 10:30.\nWe\nstart."))) == "It is 10:30. We start."
    assert read_subtitle_stream(subtitled) == list(zip(SAID, [1, 3, 5], strict=True))
    assert read_subtitle_stream(corpus / "videos/101/v0.mp4") == []
    with pytest.raises(InputError, match=r"a\.srt"):
        read_transcript(saved("no cues here", "a.srt"))


def test_every_sentence_goes_whole_to_one_segment():
    segments = [(2, 4), (6, 8)]
    assert by_segment([Cue("a.", 0), Cue("b", 3), Cue("c.", 5), Cue("d", 99)], segments) == ["a.", "b c. d"]
    assert by_segment(plain_cues("so we chop. then we fry."), segments) == ["so we chop.", "then we fry."]
    unpunctuated = by_segment(plain_cues("word " * 204), segments)
    assert [len(part.split()) for part in unpunctuated] == [102, 102]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,10\n70,3601",
        "# a comment\n1.5E+00,１０\n70,3601",
        "70 3601\n\n1.5 10\n",
        "My cuts\n0:01.5 - 0:10 chop, then fry\n1:10–1:00:01 serve",
        "00:00:01,500 --> 00:00:10,000\n00:01:10,000 --> 01:00:01,000",
        "Cuts of 2024;;\n;;\nName;End;Start\nchop;10;1,5\nserve;3601;70\n;;",
        "id\tstart_time\tend_time\n1\t1.5\t10\n2\t70\t3601",
        '"Start (s)","End (s)"\n"1.5","10"\n"70","3601"',
        "[[1.5, 10], [70, 3601]]",
        '{"Start": 1.5, "End": "0:10"}\n{"segment": [70, 3601]}',
        '{"database": {"a": {"annotations": []},'
        '"b": {"annotations": [{"segment": [1.5, 10]}, {"segment": [70, 3601]}]}}}',
    ],
)
def test_segments_as_people_write_them(saved, text):
    assert read_segments(saved(text), "b") == [(1.5, 10), (70, 3601)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,5\n9,7", "line 2: the segment ends at 7 s"),
        ("0,5\nsoon,7", "line 2: a segment's times are seconds"),
        ("start,end\n#REF!,7\n8,9", "line 2: a segment's times are seconds"),
        ("1,0,5\n2,5,9", "line 1: has more than two times"),
        ('start,end\n"1,200",1300', "line 2: is the comma"),
        ("[[0, NaN]]", "row 1: a segment's times"),
        ("[[-1, 2]]", "row 1: a segment's times"),
        ("[[0, 1],\n[2", "line 2: not JSON"),
        ("[]", "holds no segments"),
        ('{"database": {"a": {"annotations": []}, "c": {"annotations": []}}}', "has the id 'b'"),
    ],
)
def test_bad_segments_name_their_place(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_segments(saved(text), "b")


def test_segments_on_the_command_line():
    assert segments_option("0-4.5, 0:10-1:30", "b") == [(0, 4.5), (10, 90)]


def test_shots_end_at_cuts_and_not_in_motion_and_long_takes_are_split(tmp_path):
    pan = [np.roll(scene(1, 36, 64), 3 * step, axis=1) for step in range(24)]
    video = write_video(tmp_path / "a.mp4", [scene(0, 36, 64)] * 16 + pan + [scene(2, 36, 64)] * 320, rate=8)
    assert detect_shots(video) == [(0, 2), (2, 5), (5, 25), (25, 45)]
    assert detect_shots(write_video(tmp_path / "b.mp4", [scene(0)])) == [(0, 0.1)]


def test_a_dissolve_ends_a_shot(tmp_path):
    shares = np.clip(np.arange(-28, 36) / 8, 0, 1)
    video = write_video(tmp_path / "a.mp4", [scene(0) + s * (scene(1) - scene(0)) for s in shares], rate=8)
    assert detect_shots(video) == [(0, 4), (4, 8)]


def test_concept_lists(saved):
    expected = ["sauté onions, then garlic", "2 eggs"]
    assert (
        read_concepts(saved("- sauté  onions, then garlic\n\n2. 2 eggs \n2 eggs", encoding="utf-16"))
        == expected
    )
    assert read_concepts(saved(json.dumps(expected), "a.json")) == expected
    with pytest.raises(InputError, match="has 0 concepts"):
        read_concepts(saved("\n \n"))


def test_youcook2_annotations_find_their_videos_and_transcripts(videos, corpus):
    assert [video.id for video in videos["validation"]] == ["v6", "v7"]
    first = videos["training"][0]
    assert first.path == corpus / "videos/101/v0.mp4"
    assert first.spoken() == (corpus / "videos/101/v0.txt").read_text()
    assert first.reference == "A red wall. The green door opens. Blue river."
    with pytest.raises(InputError, match="--videos"):
        read_dataset(corpus / "annotations.json")
    with pytest.raises(InputError, match="no testing videos, only training, validation"):
        read_dataset(corpus / "annotations.json", "testing")


def test_rows_with_images(saved, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    steps = [
        {"segment": [5, 6], "sentence": "fry", "frame": None},
        {"segment": [0, 1], "Sentence": "chop", "frame": "a.png"},
    ]
    row = {"id": 7, "steps": steps, "transcript": ["so", "there"]}
    [video] = read_dataset(saved(json.dumps(row)), "training")
    assert (video.id, video.spoken(), video.reference) == ("7", "so there", "Chop. Fry.")
    assert [step.frames for step in video.shown_steps] == [[tmp_path / "a.png"]]
    with pytest.raises(InputError, match=r"row 2, step 2: .*b\.png: no such file"):
        read_dataset(saved(json.dumps(row) + "\n" + json.dumps(row).replace("a.png", "b.png")))
