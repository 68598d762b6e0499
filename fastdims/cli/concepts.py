"""The commands of the second paper: summaries from a transcript and the concepts seen in the video."""

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from fastdims.cli import options
from fastdims.cli.summarize import print_result
from fastdims.errors import InputError
from fastdims.runtime.progress import log
from fastdims.settings import DEFAULT_IMAGE_TEXT_MODEL, DEFAULT_SUMMARIZER

if TYPE_CHECKING:
    from fastdims.concepts import ConceptSummarizer

app = Typer(
    help="Summarise a video from its transcript and the concepts seen in it.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Data = Annotated[Path, Argument(help="YouCook2's annotation file, or JSON Lines of videos and their steps.")]
Videos = Annotated[Path | None, Option(help="A folder of videos and transcripts named after their ids.")]
Subset = Annotated[str, Option(help="Which rows to take, of those that name a subset.")]
Encoder = Annotated[
    str | None, Option("--image-text-model", help=f"The default is {DEFAULT_IMAGE_TEXT_MODEL}.")
]
Summarizer = Annotated[
    str | None, Option(help=f"The default is the model's own, or else {DEFAULT_SUMMARIZER}.")
]
Top = Annotated[int | None, Option(min=1, max=20, help="Concepts a segment; the default is 1 to 3.")]
Beams = Annotated[int | None, Option(min=1, max=32, help="The default is the summariser's own.")]


@app.command()
def train(
    data: Data,
    out: Annotated[Path, Option(help="The folder for the model.")],
    videos: Videos = None,
    subset: Subset = "training",
    preset: options.Preset = None,
    encoder: Encoder = None,
    pooling: Annotated[str | None, Option(help="resampler, learned or pretrained.")] = None,
    batches: Annotated[str | None, Option(help="frames or text, for k-means on those; or random.")] = None,
    clusters: Annotated[int | None, Option(help="Of k-means.")] = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    epochs: Annotated[int | None, Option(help="Of the pooling, on cached features.")] = None,
    tune_epochs: Annotated[int | None, Option(help="Of the encoders, before they are frozen.")] = None,
    fine_tune: Annotated[str | None, Option(metavar="SUMMARIZER", help="Also fine-tune this one.")] = None,
    fine_tune_epochs: Annotated[int, Option(min=1)] = 1,
    seed: int | None = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Learn to name what a segment shows, and optionally fine-tune a summariser."""
    from fastdims import concepts
    from fastdims.concepts.summarizer import SUMMARIZER_FOLDER
    from fastdims.training.checkpoints import check_free
    from fastdims.writers.pretrained import TextSummarizer

    if preset not in (None, "default", "paper"):
        raise InputError(f"the preset must be default or paper, not {preset!r}")
    named: dict[str, Any] = {"encoder": encoder, "pooling": pooling, "batches": batches, "clusters": clusters}
    named |= {"batch_size": batch_size, "learning_rate": learning_rate, "seed": seed}
    named |= {"epochs": epochs, "tune_epochs": tune_epochs}
    changes = {name: value for name, value in named.items() if value is not None}
    config = (
        concepts.ConceptConfig.paper(**changes) if preset == "paper" else concepts.ConceptConfig(**changes)
    )
    check_free(out, overwrite)
    own_summarizer = out / SUMMARIZER_FOLDER
    if own_summarizer.exists() and not (out / "config.json").exists():
        raise InputError(f"{own_summarizer} is in the way and belongs to no model; choose another folder")
    dataset = concepts.read_dataset(data, subset, videos)
    if fine_tune:  # what would stop it is found before the long part
        if Path(fine_tune).resolve() == own_summarizer.resolve():
            raise InputError(f"fine-tuning {fine_tune} further needs a new --out")
        TextSummarizer(fine_tune, device)
        if not [video for video in dataset if video.spoken()]:
            raise InputError(f"{data}: no video has a transcript to fine-tune the summariser on")
    model = concepts.train(dataset, config, device)
    model.save(out)
    if own_summarizer.exists():
        shutil.rmtree(own_summarizer)
    if fine_tune:
        concepts.fine_tune(fine_tune, model, dataset, own_summarizer, epochs=fine_tune_epochs)
    print(f"Wrote a model with {len(model.concepts):,} concepts to {out}.")


@app.command()
def evaluate(
    model: Annotated[str, Argument(help="A folder from `concepts train`, or a hub name.")],
    data: Data,
    videos: Videos = None,
    subset: Subset = "validation",
    summaries: Annotated[bool, Option(help="Score summaries too, which takes far longer.")] = True,
    limit: Annotated[int | None, Option(min=1, help="Summarise only this many videos.")] = None,
    summarizer: Summarizer = None,
    top: Top = None,
    beams: Beams = None,
    as_json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Top-1 and top-3 accuracy of the concepts, and ROUGE with no, predicted and random concepts."""
    from fastdims import concepts

    dataset = concepts.read_dataset(data, subset, videos)
    loaded = concepts.ConceptModel.from_pretrained(model, device)
    spoken = [video for video in dataset if summaries and video.shown_steps and video.spoken()][:limit]
    pipeline = _summarizer(loaded, model, summarizer, top, beams) if spoken else None
    report = {"concepts": (scores := concepts.evaluate_concepts(loaded, dataset))}
    if not as_json:
        print(
            f"Top-1 {scores['top1']:.1%}, top-3 {scores['top3']:.1%}: "
            f"{scores['segments']:,} segments, {scores['candidates']:,} candidate sentences"
        )
    if pipeline:
        report["summaries"] = concepts.evaluate_summaries(pipeline, spoken)
    elif summaries:
        log.warning("note: no video has both frames and a transcript, so no summaries were scored")
    if as_json:
        print(json.dumps(report))
    elif pipeline:
        _print_rouge(report["summaries"])


@app.command()
def summarize(
    video: Path,
    model: Annotated[str | None, Option(help="A folder from `concepts train`, or a hub name.")] = None,
    concept_list: Annotated[Path | None, Option("--concepts", help="Your own concepts, one a line.")] = None,
    transcript: Annotated[
        Path | None, Option(help="Text, SRT or WebVTT; else the video's subtitles.")
    ] = None,
    segments: Annotated[
        str | None, Option(help="Times such as 0-12,0:12-1:30, or a file of them; else the video's shots.")
    ] = None,
    video_id: Annotated[
        str | None, Option("--id", help="In a file of segments; else the video's name.")
    ] = None,
    incremental: Annotated[bool, Option("--incremental", help="Print a summary after each segment.")] = False,
    out: Annotated[Path | None, Option(help="A folder for the covers, the JSON and the HTML page.")] = None,
    covers: Annotated[int | None, Option(min=0, max=100, help="The default is 1 with --out, else 0.")] = None,
    encoder: Encoder = None,
    summarizer: Summarizer = None,
    top: Top = None,
    beams: Beams = None,
    as_json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Summarise a video with a trained model's concepts, or with your own and no training."""
    if not (model or concept_list):
        raise InputError("give --concepts FILE (sentences that the video may show, one a line), or --model")
    if model and encoder:
        raise InputError("a --model has its own image-text model: leave --image-text-model out")
    if not video.is_file():
        raise InputError(f"{video}: no such file")
    from fastdims import concepts
    from fastdims.io.segments import segments_option

    times = segments_option(segments, video_id or video.stem) if segments else None
    cues = concepts.read_transcript(transcript) if transcript else None
    own = concepts.read_concepts(concept_list) if concept_list else []
    if model:
        loaded = concepts.ConceptModel.from_pretrained(model, device)
        if own:
            loaded.set_concepts(own)
    else:
        loaded = concepts.ConceptModel.untrained(own, encoder or DEFAULT_IMAGE_TEXT_MODEL, device)
    pipeline = _summarizer(loaded, model, summarizer, top, beams)
    covers = int(out is not None) if covers is None else covers
    if incremental:
        for result in pipeline.stream(video, cues, times, covers):
            if not result.finished:
                so_far = f"{result.segments[-1].segment[1]:7.1f} s  {result.summary}"
                print(json.dumps(result.to_dict(), ensure_ascii=False) if as_json else so_far, flush=True)
    else:
        result = pipeline(video, cues, times, covers)
    if out:
        log.info(f"The page is {result.save(out)}")
    else:
        result.save_covers(".", name=None)
    print_result(result, as_json)
    for (start, end), seen in [] if as_json else result.segments:
        print(f"Seen:    {start:.1f} to {end:.1f} s, {'; '.join(concept.text for concept in seen)}")


def _summarizer(
    model: Any, source: str | None, name: str | None, top: int | None, beams: int | None
) -> "ConceptSummarizer":
    from fastdims.concepts.summarizer import ConceptSummarizer, summarizer_of
    from fastdims.writers.pretrained import Decoding, TextSummarizer

    name = name or (summarizer_of(source) if source else DEFAULT_SUMMARIZER)
    text_summarizer = TextSummarizer(name, model.encoder.device, Decoding(beams))
    return ConceptSummarizer(model, text_summarizer, top)


def _print_rouge(report: dict[str, Any]) -> None:
    print(f"\n{report['videos']:,} videos; precision / recall / F1")
    print(f"{'Concepts':<11}{'ROUGE-1':<22}{'ROUGE-2':<22}ROUGE-L")
    for condition in ("none", "predicted", "random"):
        cells = (
            " / ".join(f"{100 * x:4.1f}" for x in scores.values()) for scores in report[condition].values()
        )
        print(f"{condition:<11}" + "    ".join(cells))
    for other in ("none", "random"):
        gain = report[f"gain_over_{other}"]
        low, high = (100 * bound for bound in gain["interval"])
        print(
            f"ROUGE-1 F1, predicted over {other}: {100 * gain['mean']:+.1f} (95%: {low:+.1f} to {high:+.1f})"
        )
