import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fastdims.errors import InputError
from fastdims.io.transcripts import Cue, joined
from fastdims.speech import Transcriber, Transcript, recognizer
from fastdims.speech.cues import Piece, cues_of
from fastdims.speech.languages import LanguageVote
from fastdims.speech.search import Hypothesis
from fastdims.speech.windows import speech_windows
from tests.pretrained import tiny
from tests.speech.sounds import RATE, Track, music, noise, silence, windows_of, write


@pytest.fixture(scope="module")
def transcriber():
    return Transcriber("openai/whisper-tiny")


@pytest.fixture
def no_model(tmp_path):
    return Transcriber(str(tmp_path / "missing"))


def test_quiet_speech_on_a_second_track_after_music_is_heard_and_timed(transcriber, spoken, tmp_path):
    first, second = spoken.values()
    sound = np.concatenate([music(5), silence(15), first, silence(40), second]) / 100
    video = write(tmp_path / "a.mkv", Track(silence(3)), Track(sound, start=2))
    with ThreadPoolExecutor(2) as threads:
        transcript, again = threads.map(transcriber, [video, video])
    assert [cue.text for cue in transcript.cues] == list(spoken)
    times = np.cumsum([22, len(first) / RATE, 40, len(second) / RATE])
    assert [time for cue in transcript.cues for time in (cue.start, cue.end)] == pytest.approx(times, abs=0.4)
    assert again == transcript == Transcript(transcript.cues, notes=[])


@pytest.mark.parametrize("fault", ["loop", "early end"])
def test_a_window_that_goes_wrong_is_heard_again_in_halves(transcriber, spoken, monkeypatch, fault):
    search = recognizer.greedy_search

    def fail_once(*arguments):
        monkeypatch.undo()
        [whole] = search(*arguments)
        attention = [*whole.attention[:2], whole.attention[-1]]
        return [Hypothesis(whole.tokens[:2], attention, [0, 0, 0], finished=fault != "loop")]

    monkeypatch.setattr(recognizer, "greedy_search", fail_once)
    first, second = spoken.values()
    windows = speech_windows([np.concatenate([first, silence(1), second, silence(1), first])])
    assert joined(list(transcriber._recognizer(windows, "en"))) == " ".join([*spoken, *spoken][:3])


def test_whisper_writes_nothing_for_a_noise_that_was_taken_for_speech(transcriber):
    [window] = windows_of(np.ones(31), 512)
    window.frames["samples"] = noise(1, slope=1)[: 31 * 512].reshape(31, 512)
    assert list(transcriber._recognizer([window], None)) == []


def test_an_unknown_language_is_refused(transcriber):
    with pytest.raises(InputError, match="knows no language 'chinese', only af, "):
        list(transcriber._recognizer([], "chinese"))


@pytest.mark.parametrize("sound", [silence(0), silence(5), noise(10), noise(10, slope=1), music(10)])
def test_no_speech_gives_one_note_and_needs_no_model(no_model, tmp_path, sound):
    video = write(tmp_path / "a.mkv", Track(sound, codec="pcm_s16le"))
    assert no_model(video) == Transcript([], [f"No speech was heard in {video}."])


def test_no_audio_track_gives_one_note(no_model, tmp_path):
    transcript = no_model(write(tmp_path / "a.mp4"))
    [note] = transcript.notes
    assert not transcript.cues and "has no audio track" in note


def test_subtitles_come_before_speech_and_keep_their_times(no_model, tmp_path):
    (tmp_path / "a.srt").write_text("1\n00:00:00,200 --> 00:00:00,900\nHello.\n")
    video = tiny.write_video(tmp_path / "a.mkv", [tiny.scene(0)] * 10, subtitles=tmp_path / "a.srt")
    assert no_model(video) == Transcript([Cue("Hello.", 0.2, 0.9)])


@pytest.mark.parametrize(
    ("contents", "message"), [(None, "no such file"), (b"", "is empty"), (b"words" * 99, "not a video file")]
)
def test_a_file_that_is_no_video(no_model, tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "a.mp4").write_bytes(contents)
    with pytest.raises(InputError, match=rf"a\.mp4: .*{message}"):
        no_model(tmp_path / "a.mp4")


def test_a_missing_or_wrong_model_or_library_gives_one_line(no_model, spoken, tmp_path, monkeypatch):
    video = write(tmp_path / "a.mkv", Track(np.concatenate(list(spoken.values()))))
    with pytest.raises(InputError, match=r"^cannot load .*missing as a speech recogniser: [^\n]*$"):
        no_model(video)
    (tmp_path / "config.json").write_text('{"model_type": "bart"}')
    with pytest.raises(InputError, match="is not a Whisper model"):
        Transcriber(str(tmp_path))(video)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="needs transformers"):
        no_model(video)


def test_listening_to_noise_imports_no_transformers_and_leaves_torchs_threads(tmp_path):
    program = (
        "import sys, torch, fastdims.speech; torch.set_num_threads(3); "
        "fastdims.speech.Transcriber()(sys.argv[1]); "
        "print('transformers' in sys.modules, torch.get_num_threads())"
    )
    video = write(tmp_path / "a.mkv", Track(noise(1)))
    assert subprocess.check_output([sys.executable, "-c", program, video], text=True) == "False 3\n"


def test_the_identity_is_json_and_tells_settings_apart():
    settings = [{}, {"language": "zh"}, {"model": "openai/whisper-tiny"}]
    assert len({json.dumps(Transcriber(device=torch.device("cpu"), **s).identity) for s in settings}) == 3


def test_a_window_takes_its_files_language_unless_it_is_clearly_in_another():
    vote = LanguageVote(["cy", "en", "zh"])
    chances = np.array([[0.95, 0.05, 0], [0, 0, 1], [0.1, 0.6, 0.3], [0, 0.98, 0.02], [0, 0, 1]])
    assert vote(chances, np.array([1, 25, 10, 12, 25])) == ["zh", "zh", "zh", "en", "zh"]
    assert vote(np.array([[0.7, 0.3, 0]]), np.array([3])) == ["zh"]
    assert LanguageVote(vote.codes, main="en")(chances[:2], np.array([1, 25])) == ["en", "zh"]


def test_mandarin_is_simplified_with_its_own_punctuation():
    [window] = windows_of(np.ones(300), 512)
    texts = ["價格", "漲了", "3", ".", "5", "元", ",", "對", "嗎", "?", "對", "。"]
    pieces = [Piece(text, index * 0.64, (index + 1) * 0.64) for index, text in enumerate(texts)]
    expected = [Cue("价格涨了3.5元，对吗？", 0, 5.76), Cue("对。", 6.4, 7.04)]
    assert list(cues_of(pieces, window, "zh")) == expected


def test_text_with_no_full_stop_is_cut_at_its_longest_pause():
    [window] = windows_of(np.repeat([1, 0, 1], [50, 1000, 200]), 512)
    pieces = [Piece(" so", 0, 1.9), Piece(" we", 1.9, 4), Piece(" chop", 4, 6), Piece(" it", 6, 9)]
    assert list(cues_of(pieces, window, "en")) == [Cue("so", 0, 1.6), Cue("we chop it", 33.6, 40)]
