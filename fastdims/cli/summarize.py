"""The commands that end in a summary and a cover."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fastdims.cli import options
from fastdims.errors import InputError
from fastdims.runtime.progress import log
from fastdims.settings import DEFAULT_IMAGE_TEXT_MODEL, DEFAULT_SUMMARIZER

if TYPE_CHECKING:
    from fastdims.summarizer.result import Result


def summarize(
    video: Annotated[Path | None, Argument(help="The article's video.")] = None,
    article: Annotated[Path | None, Option(help="A text file.")] = None,
    batch: Annotated[Path | None, Option(help="A manifest, to summarise every row. It resumes.")] = None,
    model: Annotated[str | None, Option(help="A DIMS model's folder or hub name.")] = None,
    out: Annotated[Path | None, Option(help="A folder for the covers, the JSON and the HTML page.")] = None,
    covers: Annotated[int, Option(min=1, max=100, help="How many covers to give.")] = 1,
    as_json: options.Json = False,
    summarizer: Annotated[
        str | None, Option(help=f"With no --model; the default is {DEFAULT_SUMMARIZER}.")
    ] = None,
    image_text_model: Annotated[
        str | None, Option(help=f"With no --model; the default is {DEFAULT_IMAGE_TEXT_MODEL}.")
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
    if (article is None) == (batch is None) or (batch and (video or not out)):
        raise InputError("give [VIDEO] --article FILE, or --batch DATA --out DIR")
    if model and (summarizer or image_text_model):
        raise InputError("--summarizer and --image-text-model stand in for --model: give one or the other")
    if changes and not model:
        raise InputError("--set and --config change a DIMS model, and there is no --model")
    if missing := next((path for path in (video, batch) if path and not path.exists()), None):
        raise InputError(f"{missing}: no such file")
    text = read_article(article, columns) if article else ""

    from fastdims.summarizer import Summarizer

    with process_group(device):
        if model:
            summarise = Summarizer.from_pretrained(model, device, **changes)
        else:
            summarise = Summarizer.untrained(summarizer, image_text_model, device)
        if batch and out:
            from fastdims.summarizer.batch import summarize_manifest

            done = summarize_manifest(summarise, batch, out, covers, columns)
            if rank() == 0:
                counts = {"path": str(done.path), "rows": done.rows, "failed": done.failed}
                print(json.dumps(counts) if as_json else f"Wrote {done.rows:,} summaries to {done.path}.")
            return
    result = summarise(text, video, covers=covers, explain=out is not None)
    if out:
        log.info(f"The page is {result.save(out)}")
    elif video:
        result.save_covers(".", name=None)
    print_result(result, as_json)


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
    print_result(shown.result, False)
    print(f"Page:    {shown.page}")


def print_result(result: "Result", as_json: bool) -> None:
    for note in result.notes:
        log.warning(f"note: {note}")
    if as_json:
        print(json.dumps(result.to_dict(), ensure_ascii=False))
        return
    print(result.summary, *result.alternatives, sep="\n")
    for cover in result.covers:
        time = "" if cover.seconds is None else f" at {cover.seconds:.2f} s"
        score = "not chosen by a model" if cover.score is None else f"score {cover.score:.3f}"
        print(f"Cover:   {f'{cover.path}, ' if cover.path else ''}frame {cover.index}{time}, {score}")
