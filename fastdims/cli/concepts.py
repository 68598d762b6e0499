"""The commands of the second paper: summaries from a transcript and the concepts seen in the video."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from fastdims.cli import options
from fastdims.cli.report import print_report, table, with_interval
from fastdims.cli.summarize import deliver, print_result
from fastdims.errors import InputError
from fastdims.runtime.progress import log
from fastdims.settings import DEFAULT_SPEECH_MODEL, DEFAULT_SUMMARIZER, ConceptConfig, ConceptSummarySettings
from fastdims.settings.concepts import DEFAULT_CONCEPT_ENCODER

if TYPE_CHECKING:
    from fastdims.concepts import ConceptModel, ConceptSummarizer

app = Typer(
    help="Summarise a video from its transcript and the concepts seen in it.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Data = Annotated[Path, Argument(help="YouCook2's annotation file, or JSON Lines of videos and their steps.")]
Videos = Annotated[Path | None, Option(help="A folder of videos and transcripts named after their ids.")]
Subset = Annotated[str, Option(help="Which rows to take, of those that name a subset.")]
Encoder = Annotated[
    str | None, Option("--image-text-model", help=f"The default is {DEFAULT_CONCEPT_ENCODER}.")
]
Summarizer = Annotated[
    str | None, Option(help=f"The default is the model's own, or else {DEFAULT_SUMMARIZER}.")
]
Top = Annotated[int | None, Option(help="The most concepts a segment; the default is 1 to 3.")]
Beams = Annotated[int | None, Option(help="The default is the summariser's own.")]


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
    config: options.Config = None,
    setting: options.Set = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Learn to name what a segment shows, and optionally fine-tune a summariser."""
    changes = options.changes(
        config,
        setting,
        ConceptConfig,
        encoder=encoder,
        pooling=pooling,
        batches=batches,
        clusters=clusters,
        batch_size=batch_size,
        learning_rate=learning_rate,
        epochs=epochs,
        tune_epochs=tune_epochs,
        seed=seed,
    )
    settings = ConceptConfig.preset(preset).change(changes)
    from fastdims import concepts
    from fastdims.store.layout import SUMMARIZER_FOLDER
    from fastdims.store.saving import saving_model
    from fastdims.writers.pretrained import TextSummarizer

    dataset = concepts.read_dataset(data, subset, videos)
    inputs = [data, config, *(Path(fine_tune).glob("*") if fine_tune else ())]
    with saving_model(out, "concepts", "overwrite" if overwrite else "new", inputs) as staged:
        if fine_tune:  # what would stop it is found before the long part
            TextSummarizer(fine_tune, device)
            if not any(video.spoken() for video in dataset):
                raise InputError(f"{data}: no video has a transcript to fine-tune the summariser on")
        model = concepts.train(dataset, settings, device)
        model.save(staged)
        if fine_tune:
            concepts.fine_tune(fine_tune, model, dataset, staged / SUMMARIZER_FOLDER, epochs=fine_tune_epochs)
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
    config: options.Config = None,
    setting: options.Set = None,
    device: options.Device = None,
) -> None:
    """Top-1 and top-3 accuracy of the concepts, and ROUGE with no, predicted and random concepts."""
    changes = options.changes(config, setting, ConceptSummarySettings, top=top, beams=beams)
    settings = ConceptSummarySettings().change(changes)
    from fastdims import concepts

    dataset = concepts.read_dataset(data, subset, videos)
    loaded = concepts.ConceptModel.from_pretrained(model, device)
    spoken = [video for video in dataset if summaries and video.shown_steps and video.spoken()][:limit]
    pipeline = _pipeline(loaded, model, summarizer, settings) if spoken else None
    report = {"concepts": concepts.evaluate_concepts(loaded, dataset)}
    if pipeline:
        log.info(f"{_accuracy(report['concepts'])}. Now the summaries.")
        report["summaries"] = concepts.evaluate_summaries(pipeline, spoken)
    elif summaries:
        log.warning("note: no video has both frames and a transcript, so no summaries were scored")
    print_report(report, as_json, _report_blocks)


@app.command()
def summarize(
    video: Path,
    model: Annotated[str | None, Option(help="A folder from `concepts train`, or a hub name.")] = None,
    concept_list: Annotated[Path | None, Option("--concepts", help="Your own concepts, one a line.")] = None,
    transcript: options.Transcript = None,
    segments: Annotated[
        str | None, Option(help="Times such as 0-12,0:12-1:30, or a file of them; else the video's shots.")
    ] = None,
    video_id: Annotated[
        str | None, Option("--id", help="In a file of segments; else the video's name.")
    ] = None,
    incremental: Annotated[bool, Option("--incremental", help="Print a summary after each segment.")] = False,
    out: Annotated[Path | None, Option(help="A folder for the covers, the JSON and the HTML page.")] = None,
    covers: Annotated[int | None, Option(min=0, max=100, help="By default 1 with --out or --aspect.")] = None,
    headline: options.Headline = False,
    aspect: options.Aspects = None,
    encoder: Encoder = None,
    summarizer: Summarizer = None,
    speech_model: options.SpeechModel = None,
    speech_language: options.SpeechLanguage = None,
    top: Top = None,
    beams: Beams = None,
    as_json: options.Json = False,
    config: options.Config = None,
    setting: options.Set = None,
    device: options.Device = None,
) -> None:
    """Summarise a video with a trained model's concepts, or with your own and no training."""
    if not (model or concept_list):
        raise InputError("give --concepts FILE (sentences that the video may show, one a line), or --model")
    if model and encoder:
        raise InputError("a --model has its own image-text model: leave --image-text-model out")
    if not video.is_file():
        raise InputError(f"{video}: no such file")
    changes = options.changes(config, setting, ConceptSummarySettings, top=top, beams=beams)
    settings = ConceptSummarySettings().change(changes)
    from fastdims import concepts
    from fastdims.io.segments import segments_option
    from fastdims.speech import Transcriber
    from fastdims.summarizer.pictures import parse_aspects
    from fastdims.summarizer.result import result_outputs

    aspects = parse_aspects(aspect or ())
    if covers is None:
        covers = 1 if out or aspects else 0
    if aspects and not covers:
        raise InputError("--aspect crops covers, and there will be none")
    inputs = [video, transcript, concept_list, config, Path(segments) if segments else None]
    if out:  # refused before any model loads
        result_outputs(out, inputs, covers, aspects)
    times = segments_option(segments, video_id or video.stem) if segments else None
    cues = concepts.read_transcript(transcript) if transcript else None
    own_concepts = concepts.read_concepts(concept_list) if concept_list else []
    if model:
        loaded = concepts.ConceptModel.from_pretrained(model, device)
        if own_concepts:
            loaded.set_concepts(own_concepts)
    else:
        loaded = concepts.ConceptModel.untrained(own_concepts, encoder or DEFAULT_CONCEPT_ENCODER, device)
    pipeline = _pipeline(loaded, model, summarizer, settings, headline)
    pipeline.transcriber = Transcriber(speech_model or DEFAULT_SPEECH_MODEL, device, speech_language)
    if incremental:
        for result in pipeline.stream(video, cues, times, covers):
            if not result.finished:
                print_result(result, as_json)
    else:
        result = pipeline(video, cues, times, covers)
    deliver(result, out, as_json, inputs, aspects)


def _pipeline(
    model: "ConceptModel",
    folder: str | None,
    summarizer: str | None,
    settings: ConceptSummarySettings,
    headline: bool = False,
) -> "ConceptSummarizer":
    from fastdims.concepts.summarizer import ConceptSummarizer, load_writers, summarizer_of

    model.leniency = settings.leniency
    writers = load_writers(
        model.encoder.device,
        named=summarizer,
        default=summarizer_of(folder) if folder else DEFAULT_SUMMARIZER,
        decoding=settings.search,
        headline=headline,
    )
    return ConceptSummarizer(model, writers.first, settings.top, fallback=writers.fallback)


def _accuracy(scores: dict[str, Any]) -> str:
    return (
        f"Top-1 {scores['top1']:.1%}, top-3 {scores['top3']:.1%}: "
        f"{scores['segments']:,} segments, {scores['candidates']:,} candidate sentences"
    )


def _report_blocks(report: dict[str, Any]) -> Iterator[str]:
    yield _accuracy(report["concepts"])
    if summaries := report.get("summaries"):
        yield f"{summaries['videos']:,} videos; precision / recall / F1"
        yield rouge_table({condition: summaries[condition] for condition in ("none", "predicted", "random")})
        for other in ("none", "random"):
            gain = summaries[f"gain_over_{other}"]
            low, high = gain["interval"]
            cell = with_interval(100 * gain["mean"], 100 * low, 100 * high)
            yield f"ROUGE-1 F1, predicted over {other}, with its 95% interval: {cell}"


def rouge_table(conditions: dict[str, dict[str, dict[str, float]]]) -> str:
    """A row for each condition of `evaluate_summaries`, in percent."""

    def cell(measures: dict[str, float]) -> str:
        return " / ".join(f"{100 * value:4.1f}" for value in measures.values())

    rows = [[condition, *map(cell, scores.values())] for condition, scores in conditions.items()]
    return table(["Concepts", "ROUGE-1", "ROUGE-2", "ROUGE-L"], rows)
