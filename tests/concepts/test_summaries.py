import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from fastdims.cli import main
from fastdims.concepts import ConceptModel, ConceptSummarizer, Cue, fine_tune
from fastdims.concepts.evaluation import condition_prompts, rouge_report, unseen_concepts
from fastdims.concepts.summarizer import load_writers, per_segment
from fastdims.covers.matching import ImageTextChooser
from fastdims.errors import InputError
from fastdims.speech import Transcriber, Transcript
from fastdims.summarizer import Summarizer
from fastdims.video import probe
from fastdims.writers.pretrained import SPAN, TextSummarizer
from fastdims.writers.writer import Draft, Writer
from tests.concepts.corpus import SAID, SENTENCES, shot
from tests.pretrained.tiny import BART_CONTEXT, as_frames, cut_short, prose, scene, write_video

SEEN = [SENTENCES[colour] for colour in ("blue", "red", "green")]


@pytest.fixture
def pipeline(model, bart):
    return ConceptSummarizer(model, TextSummarizer(bart, dtype=torch.float32))


@pytest.fixture
def encoded(pipeline, monkeypatch):
    """The texts that reach the summariser's encoder."""
    texts, encode = [], pipeline.summarizer.encode
    monkeypatch.setattr(
        pipeline.summarizer,
        "encode",
        lambda text, prompt="": texts.append(f"{prompt} {text}".strip()) or encode(text, prompt),
    )
    return texts


def test_a_video_alone_gives_its_shots_concepts_and_subtitles_to_the_summariser(pipeline, encoded, subtitled):
    result = pipeline(subtitled)
    prompt, said = "Blue river. A red wall. The green door opens.", " ".join(SAID)
    assert encoded == [f"{prompt} {said}"]
    assert [segment for segment, _ in result.segments] == [(0, 2), (2, 4), (4, 6)]
    assert result.summary == pipeline.summarizer([said], [prompt])[0]


def test_a_silent_video_is_summarised_by_its_concepts(pipeline, corpus):
    result = pipeline(corpus / "videos/101/v0.mp4", segments=[(4, 6), (0, 1), (1, 2)])
    assert result.summary == "A red wall. Blue river."
    no_audio, no_transcript = result.notes
    assert "no audio" in no_audio and "no transcript" in no_transcript


@pytest.mark.parametrize("streamed", [False, True])
def test_with_nothing_said_or_seen_the_summary_is_empty(pipeline, corpus, monkeypatch, tmp_path, streamed):
    monkeypatch.setattr(pipeline.model, "leniency", -torch.inf)
    video = corpus / "videos/101/v0.mp4"
    *_, result = pipeline.stream(video, covers=1) if streamed else [pipeline(video, covers=1)]
    assert (result.summary, len(result.covers)) == ("", 1)
    assert [concepts for _, concepts in result.segments] == [[]] * 3
    _, nothing_seen, empty, *_ = result.notes
    assert "none of the concepts" in nothing_seen and "the summary is empty" in empty
    assert "0:02.00 to 0:04.00" in result.save(tmp_path).read_text("utf-8")


def test_the_note_on_a_file_that_ends_early_reaches_the_result(pipeline, tmp_path):
    video = cut_short(write_video(tmp_path / "stopped.mkv", [scene(seed) for seed in range(30)]))
    [note] = probe(video).notes
    assert note in pipeline(video, "the red boat").notes


def test_a_stream_encodes_each_segment_once_and_decodes_over_all(pipeline, encoded, subtitled):
    results = list(pipeline.stream(subtitled))
    assert encoded == [f"{seen.capitalize()}. {said}" for seen, said in zip(SEEN, SAID, strict=True)]
    assert [(len(result.segments), result.finished) for result in results] == [
        (1, False),
        (2, False),
        (3, True),
    ]
    from_scratch = [pipeline.summarizer.encode(text) for text in encoded[:3]]
    assert results[-1].summary == pipeline.summarizer.decode(from_scratch)


class Recording(Writer):
    identity = "recording"

    def write(self, stories):
        return [Draft(f"{story.seen}|{story.text}") for story in stories]


def test_speech_is_recognised_only_without_a_transcript_or_subtitles(model, corpus, subtitled, monkeypatch):
    heard = [Cue("The ferry leaves.", 1.0, 2.5)]
    monkeypatch.setattr(Transcriber, "recognize", lambda self, video: Transcript(heard, ["a note"]))
    pipeline, video = ConceptSummarizer(model, Recording()), corpus / "videos/101/v0.mp4"
    result = pipeline(video)
    assert (result.article, result.notes) == ("The ferry leaves.", ["a note"])
    assert result.to_dict()["transcript"] == [{"start": 1.0, "end": 2.5, "text": "The ferry leaves."}]
    assert pipeline(subtitled).article == " ".join(SAID)
    assert [pipeline(video, given).article for given in ("Given.", "")] == ["Given.", ""]


def test_a_stream_through_any_writer_ends_as_the_whole_does(model, subtitled):
    pipeline = ConceptSummarizer(model, Recording())
    first, _, last = (result.summary for result in pipeline.stream(subtitled))
    assert (first, last) == (f"Blue river.|{SAID[0]}", pipeline(subtitled).summary)


@pytest.mark.parametrize("streamed", [False, True])
def test_another_language_is_refused_only_by_a_named_summariser(model, bart, subtitled, streamed):
    thai = "รัฐบาลประกาศเปิดสะพานแห่งใหม่ในกรุงเทพมหานครเมื่อวันจันทร์"
    pipeline = ConceptSummarizer(model, TextSummarizer(bart))
    with pytest.raises(InputError, match="the transcript"):
        pipeline(subtitled, thai)
    assert load_writers(torch.device("cpu"), named=bart).fallback is None

    writers = load_writers(torch.device("cpu"), default=bart)
    pipeline = ConceptSummarizer(model, writers.first, fallback=writers.fallback)
    *_, result = pipeline.stream(subtitled, thai) if streamed else [pipeline(subtitled, thai)]
    expected = Summarizer(writers.fallback, ImageTextChooser(model.encoder))(thai)
    assert (result.summary, result.notes) == (expected.summary, expected.notes)
    assert result.summary and thai.startswith(result.summary.rstrip("…"))


@pytest.mark.parametrize(
    ("trained", "segments", "frames"), [(False, None, 1), (False, [(0, 6)], 3), (True, None, 3)]
)
def test_only_found_shots_with_no_training_are_judged_by_one_frame(
    model, siglip, subtitled, monkeypatch, trained, segments, frames
):
    model = model if trained else ConceptModel.untrained(["the boat"], siglip)
    batches, encode = [], model.encoder.encode_images
    monkeypatch.setattr(
        model.encoder, "encode_images", lambda batch: batches.append(len(batch)) or encode(batch)
    )
    result = ConceptSummarizer(model, Recording())(subtitled, segments=segments)
    assert sum(batches) == frames * len(result.segments)


def test_an_endless_stream_folds_the_past_into_its_summary(pipeline, encoded, monkeypatch):
    sizes, decode = [], pipeline.summarizer.decode
    monkeypatch.setattr(
        pipeline.summarizer, "decode", lambda states: sizes.append(len(states)) or decode(states)
    )
    so_far, texts = pipeline.incremental(), [prose(8, seed) for seed in range(9)]
    summaries = [so_far.add(transcript=text) for text in texts]
    assert max(sizes) <= SPAN * BART_CONTEXT
    assert [text for text in encoded if text not in summaries] == texts


def test_a_refused_segment_leaves_the_stream_as_it_was(pipeline):
    so_far = pipeline.incremental()
    assert (
        so_far.add(as_frames([shot("blue", 0)] * 2 + [shot("red", 0)] * 3 + [shot("blue", 0)] * 2))
        == "A red wall."
    )
    with pytest.raises(InputError, match="uint8"):
        so_far.add(torch.zeros(3, 3, 8, 8), "the boat")
    assert (so_far.add(), len(so_far.concepts)) == ("A red wall.", 2)


def test_no_condition_sees_a_sentence_that_only_the_scored_video_has(pipeline, videos):
    video = videos["validation"][0]
    video = replace(video, steps=[replace(step, sentence="add salt") for step in video.steps])
    prompts = {condition: own for condition, [own] in condition_prompts(pipeline.model, [video], 1).items()}
    assert (prompts["none"], prompts["predicted"]) == ("", "Blue river. A yellow light. A red wall.")
    assert prompts["random"].count(".") == 3
    assert "salt" not in prompts["random"]
    [of_training_video] = unseen_concepts(pipeline.model, videos["training"][:1], 1)
    assert {concept.text for step in of_training_video for concept in step} == {SENTENCES["yellow"]}


@pytest.mark.parametrize(
    ("concepts", "segments", "top"), [(1000, 3, 3), (1000, 4, 2), (1000, 8, 1), (20, 3, 1)]
)
def test_few_segments_take_more_concepts_from_a_long_list(concepts, segments, top):
    assert per_segment(SimpleNamespace(concepts=range(concepts)), segments) == top


def test_the_report_holds_precision_recall_and_paired_gains():
    report = rouge_report(
        ["a b c d"] * 2, {"none": ["a b"] * 2, "predicted": ["a b c d"] * 2, "random": ["e"] * 2}
    )
    assert report["none"]["rouge1"] == pytest.approx({"precision": 1, "recall": 0.5, "f1": 2 / 3})
    assert report["gain_over_none"]["mean"] == pytest.approx(1 / 3)
    assert report["gain_over_random"]["interval"] == [1, 1]


def test_fine_tuning_makes_the_references_likelier(model, videos, bart, tmp_path):
    def loss(name):
        summarizer, video = TextSummarizer(name, "cpu", dtype=torch.float32), videos["validation"][0]
        labels = summarizer.tokenizer(video.reference, return_tensors="pt").input_ids
        return summarizer.model(
            **summarizer.decoder_inputs([summarizer.encode(video.spoken())]), labels=labels
        ).loss

    fine_tune(bart, model, videos["training"], tmp_path / "tuned", epochs=8, learning_rate=1e-2)
    assert loss(str(tmp_path / "tuned")) < 0.6 * loss(bart)


@pytest.fixture
def run(capsys):
    def command(*arguments, code=0):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments)])
        output = capsys.readouterr()
        assert stop.value.code == code, output.err
        return output.err if code else output.out

    return command


def test_the_commands_train_evaluate_and_summarise(run, corpus, siglip, bart, subtitled, tmp_path):
    data, model = [corpus / "annotations.json", "--videos", corpus / "videos"], tmp_path / "model"
    training = ["concepts", "train", *data, "--out", model, "--image-text-model", siglip, "--epochs", 1]
    assert "4 concepts" in run(*training, "--fine-tune", bart)
    assert "already holds a model" in run(*training, code=1)

    report = json.loads(run("concepts", "evaluate", model, *data, "--json"))
    assert (report["concepts"]["segments"], report["summaries"]["videos"]) == (6, 2)
    assert "predicted over random" in run("concepts", "evaluate", model, *data, "--limit", 1)

    options = ["--segments", "0-2,2-6", "--incremental", "--covers", 2, "--out", tmp_path / "out", "--json"]
    first, last = map(
        json.loads, run("concepts", "summarize", subtitled, "--model", model, *options).splitlines()
    )
    assert (first["finished"], [segment["end"] for segment in last["segments"]]) == (False, [2, 6])
    assert [Image.open(cover["path"]).size for cover in last["covers"]] == [(64, 36)] * 2

    run(*training, "--overwrite")
    assert not (model / "summarizer").exists()


def test_the_commands_that_need_no_training(run, siglip, bart, subtitled, tmp_path):
    (tmp_path / "own.txt").write_text("the boat\n")
    (tmp_path / "article.txt").write_text(prose(30))
    models = ["--image-text-model", siglip, "--summarizer", bart]
    assert "4.0 to 6.0 s, the boat" in run(
        "concepts", "summarize", subtitled, "--concepts", tmp_path / "own.txt", *models
    )
    assert "--concepts FILE" in run("concepts", "summarize", subtitled, code=1)

    options = ["--article", tmp_path / "article.txt", "--covers", 3, "--out", tmp_path, "--json"]
    result = json.loads(run("summarize", subtitled, *options, *models))
    assert result["summary"] == TextSummarizer(bart)([prose(30)])[0]
    assert sorted(cover["seconds"] // 2 for cover in result["covers"]) == [0, 1, 2]
