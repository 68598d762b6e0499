import pytest

from fastdims.errors import InputError
from fastdims.io.segments import read_segments, segments_option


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
        "start_ms,end_ms\n1500,10000\n70000,3601000",
        '{"segments": [{"start": 1.5, "end": 10, "text": "chop"}, {"start": 70, "end": 3601}]}',
        '{"start": [1.5, 70], "end": [10, 3601]}',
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
        ("start,end\n#REF!,7\n8,9", "row 2: a segment's times are seconds"),
        ("1,0,5\n2,5,9", "line 1: has more than two times"),
        ('start,end\n"1,200",1300', "row 2: is the comma"),
        ("[[0, NaN]]", "row 1: a segment's times"),
        ("[[-1, 2]]", "row 1: a segment's times"),
        ("[[0, 1],\n[2", "line 2: not valid JSON"),
        ("start_frame,end_frame\n1,48", "start_frame counts frames"),
        ("[]", "holds no segments"),
        ('{"database": {"a": {"annotations": []}, "c": {"annotations": []}}}', "has the id 'b'"),
    ],
)
def test_bad_segments_name_their_row(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_segments(saved(text), "b")


def test_segments_on_the_command_line():
    assert segments_option("0-4.5, 0:10-1:30", "b") == [(0, 4.5), (10, 90)]


@pytest.mark.parametrize("top", ["", "Timecode List:,00:00:02.000\n"])
def test_pyscenedetect_gives_seconds_and_not_frames(saved, top):
    header = "Scene Number,Start Frame,Start Timecode,Start Time (seconds),End Frame,End Timecode,"
    text = f"{top}{header}End Time (seconds)\n1,1,00:00:00.000,0.000,48,00:00:02.000,2.000\n"
    assert read_segments(saved(text, "scenes.csv")) == [(0, 2)]
