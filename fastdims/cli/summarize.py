"""The commands that end in a summary and a cover, and the one way in which a result is saved and printed."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fastdims.cli import options
from fastdims.covers import CHOOSERS
from fastdims.errors import InputError
from fastdims.runtime.progress import log
from fastdims.settings import DEFAULT_IMAGE_TEXT_MODEL, DEFAULT_SUMMARIZER
from fastdims.writers import WRITERS

if TYPE_CHECKING:
    from fastdims.summarizer.result import Result


def summarize(
    video: Annotated[Path | None, Argument(help="The article's video.")] = None,
    article: Annotated[Path | None, Option(help="A text file.")] = None,
    batch: Annotated[Path | None, Option(help="A manifest, to summarise every row. It resumes.")] = None,
    model: Annotated[str | None, Option(help="A DIMS model's folder or hub name.")] = None,
    out: Annotated[Path | None, Option(help="A folder for the covers, the JSON and the HTML page.")] = None,
    covers: Annotated[int, Option(min=0, max=100, help="How many covers to give.")] = 1,
    as_json: options.Json = False,
    writer: Annotated[
        str | None,
        Option(metavar="|".join(WRITERS), help="The default is dims with --model, else pretrained."),
    ] = None,
    chooser: Annotated[
        str | None,
        Option(
            metavar="|".join(CHOOSERS), help="Of covers. The default is dims with --model, else image-text."
        ),
    ] = None,
    summarizer: Annotated[
        str | None, Option(help=f"Write with this pretrained model; the default is {DEFAULT_SUMMARIZER}.")
    ] = None,
    image_text_model: Annotated[
        str | None, Option(help=f"Choose covers with this one; the default is {DEFAULT_IMAGE_TEXT_MODEL}.")
    ] = None,
    config: options.Config = None,
    setting: options.Set = None,
    column: options.Columns = None,
    device: options.Device = None,
) -> None:
    """Write an article's summary and choose its video's cover. With no --model, pretrained models do it."""
    from fastdims.data.manifest import read_article
    from fastdims.runtime.distributed import process_group, rank

    changes, columns = options.changes(config, setting), options.column_names(column)
    is_one = not batch and (article or (video and writer == "none"))
    is_batch = batch and out and not (video or article)
    if not (is_one or is_batch):
        raise InputError("give [VIDEO] --article FILE, or --batch DATA --out DIR")
    if missing := next((path for path in (video, batch) if path and not path.exists()), None):
        raise InputError(f"{missing}: no such file")
    text, inputs = read_article(article, columns) if article else None, [article, video, config]

    from fastdims.summarizer import Summarizer
    from fastdims.summarizer.result import result_outputs

    if out and not batch:  # refused before any model loads
        result_outputs(out, inputs, covers if video else 0)
    with process_group(device):
        pipeline = Summarizer.load(
            writer=writer,
            chooser=chooser,
            model=model,
            summarizer=summarizer,
            image_text_model=image_text_model,
            device=device,
            **changes,
        )
        if batch and out:
            from fastdims.summarizer.batch import summarize_manifest

            done = summarize_manifest(pipeline, batch, out, covers, columns)
            if rank() == 0:
                counts = {"path": str(done.path), "rows": done.rows, "failed": done.failed}
                print(json.dumps(counts) if as_json else f"Wrote {done.rows:,} summaries to {done.path}.")
            return
    deliver(pipeline(text, video, covers=covers, explain=out is not None), out, as_json, inputs)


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


def deliver(result: "Result", out: Path | None, as_json: bool, inputs: Sequence[Path | None] = ()) -> None:
    """Saves a result in `out`, or else its covers in the current folder, and prints it."""
    if out:
        log.info(f"The page is {result.save(out, inputs)}")
    else:
        result.save_covers(".")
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
    for (start, end), concepts in result.segments:
        seen = "; ".join(concept.text for concept in concepts) or "none of the concepts"
        print(f"Seen:    {start:.1f} to {end:.1f} s, {seen}")
