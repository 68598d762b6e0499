"""The commands that end in a summary and a cover, and the one way in which a result is saved and printed."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fastdims.cli import options
from fastdims.errors import InputError
from fastdims.runtime.progress import log

if TYPE_CHECKING:
    from fastdims.covers.cropping import Aspect
    from fastdims.summarizer.result import Result


def summarize(
    video: Annotated[
        Path | None, Argument(help="The video. With no article, its speech is summarised.")
    ] = None,
    article: Annotated[Path | None, Option(help="Plain text, a saved web page or Markdown.")] = None,
    transcript: options.Transcript = None,
    batch: Annotated[
        Path | None, Option(help="A manifest or a folder of videos, to summarise all. It resumes.")
    ] = None,
    model: Annotated[str | None, Option(help="A DIMS model's folder or hub name.")] = None,
    out: Annotated[Path | None, Option(help="A folder for the covers, the JSON and the HTML page.")] = None,
    covers: Annotated[int, Option(min=0, max=100, help="How many covers to give.")] = 1,
    as_json: options.Json = False,
    headline: options.Headline = False,
    aspect: options.Aspects = None,
    writer: options.Writer = None,
    chooser: options.Chooser = None,
    summarizer: options.Summarizer = None,
    image_text_model: options.ImageTextModel = None,
    speech_model: options.SpeechModel = None,
    speech_language: options.SpeechLanguage = None,
    config: options.Config = None,
    setting: options.Set = None,
    column: options.Columns = None,
    device: options.Device = None,
) -> None:
    """Summarise an article or a video, and choose the cover. With no --model, pretrained models do it."""
    from fastdims.data.manifest import read_article
    from fastdims.runtime.distributed import process_group, rank
    from fastdims.summarizer.pictures import parse_aspects

    changes, columns = options.changes(config, setting), options.column_names(column)
    has_story = bool(video or article or transcript)
    if has_story == bool(batch) or (batch and not out):
        raise InputError("give a VIDEO, an --article FILE or both; or else --batch DATA --out DIR")
    if missing := next((path for path in (video, batch, transcript) if path and not path.exists()), None):
        raise InputError(f"{missing}: no such file")
    text, inputs = read_article(article, columns) if article else None, [article, video, transcript, config]
    aspects = parse_aspects(aspect or ())
    if aspects and not (covers and (video or batch)):
        raise InputError("--aspect crops covers, and there will be none")

    from fastdims.summarizer import Summarizer
    from fastdims.summarizer.result import result_outputs

    if out and not batch:  # refused before any model loads
        result_outputs(out, inputs, covers if video else 0, aspects)
    with process_group(device):
        pipeline = Summarizer.load(
            writer=writer,
            chooser=chooser,
            model=model,
            summarizer=summarizer,
            image_text_model=image_text_model,
            headline=headline,
            speech_model=speech_model,
            speech_language=speech_language,
            device=device,
            **changes,
        )
        if batch and out:
            from fastdims.summarizer.batch import summarize_manifest

            done = summarize_manifest(pipeline, batch, out, covers, columns, aspects)
            if rank() == 0:
                counts = {"path": str(done.path), "rows": done.rows, "failed": done.failed}
                print(json.dumps(counts) if as_json else f"Wrote {done.rows:,} summaries to {done.path}.")
            return
    result = pipeline(text, video, transcript=transcript, covers=covers, explain=out is not None)
    deliver(result, out, as_json, inputs, aspects)


def demo(
    out: Annotated[Path, Argument(help="The folder for the corpus, the model and the result.")] = Path(
        "fastdims-demo"
    ),
    device: options.Device = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Train again if the folder holds a model.")
    ] = False,
) -> None:
    """Make a small corpus, train on it and summarise an unseen video. It downloads nothing."""
    from fastdims.demo import run

    shown = run(out, device, overwrite)
    print("The data is generated: these scores show that the parts work, not how good real summaries are.")
    for part, share in shown.accuracy.items():
        print(f"  {share:4.0%} of {shown.tested} unseen articles: {part}")
    print(f"\nArticle: {shown.result.article}\nVideo:   {shown.video}\nSummary: ", end="")
    print_result(shown.result, as_json=False)
    print(f"Page:    {shown.page}")


def deliver(
    result: "Result",
    out: Path | None,
    as_json: bool,
    inputs: Sequence[Path | None] = (),
    aspects: Sequence["Aspect"] = (),
) -> None:
    """Saves a result in `out`, or else its covers in the current folder, and prints it."""
    if out:
        log.info(f"The page is {result.save(out, inputs, aspects)}")
    else:
        result.save_covers(".", aspects)
    print_result(result, as_json)


def print_result(result: "Result", as_json: bool) -> None:
    """Notes go to stderr. A result that is not finished takes one line."""
    for note in result.notes:
        log.warning(f"note: {note}")
    if as_json:
        print(json.dumps(result.to_dict(), ensure_ascii=False), flush=True)
        return
    if not result.finished:
        _, so_far = result.segments[-1].segment
        print(f"{so_far:7.1f} s  {result.summary}", flush=True)
        return
    print(result.summary, *result.alternatives, sep="\n")
    for cover in result.covers:
        path = f"{cover.path}, " if cover.path else ""
        time = "" if cover.seconds is None else f" at {cover.seconds:.2f} s"
        score = "not chosen by a model" if cover.score is None else f"score {cover.score:.3f}"
        print(f"Cover:   {path}frame {cover.index}{time}, {score}")
        for aspect, file in cover.crops.items():
            print(f"Crop:    {file}, {aspect}")
    for (start, end), concepts in result.segments:
        seen = "; ".join(concept.text for concept in concepts) or "none of the concepts"
        print(f"Seen:    {start:.1f} to {end:.1f} s, {seen}")
