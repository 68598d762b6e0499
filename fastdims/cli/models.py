"""The commands that train and measure models."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from fastdims.cli import options
from fastdims.cli.report import print_report, table, with_interval
from fastdims.errors import InputError
from fastdims.settings import Settings

Valid = Annotated[Path | None, Option(help="The data that picks the best epoch. The default holds out 5%.")]
Epochs = Annotated[int | None, Option(min=1, help="The default depends on the size of the corpus.")]

_HEADINGS = {
    "Words": {"word_rouge1": "ROUGE-1", "word_rouge2": "ROUGE-2", "word_rougeL": "ROUGE-L"},
    "Characters": {
        "character_rouge1": "ROUGE-1",
        "character_rouge2": "ROUGE-2",
        "character_rougeL": "ROUGE-L",
    },
    "Covers": {"map": "MAP", "recall@1": "R{n}@1", "recall@2": "R{n}@2", "recall@5": "R{n}@5"},
}


def train(
    data: options.Data,
    out: Annotated[Path, Option(help="The model's folder.")],
    valid: Valid = None,
    preset: options.Preset = None,
    epochs: Epochs = None,
    seed: int | None = None,
    backbone: options.Backbone = None,
    init: Annotated[str | None, Option(metavar="MODEL", help="Fine-tune this model.")] = None,
    config: options.Config = None,
    setting: options.Set = None,
    column: options.Columns = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Write logs to MODEL/logs.")] = False,
) -> None:
    """Train a model. Run the same command again to resume."""
    changes = options.changes(config, setting, epochs=epochs, seed=seed, backbone=backbone)
    from fastdims.runtime.distributed import process_group
    from fastdims.training.loop import train

    with process_group(device):
        train(
            data,
            valid,
            out,
            changes,
            preset=preset,
            init=init,
            columns=options.column_names(column),
            device=device,
            overwrite=overwrite,
            tensorboard=tensorboard,
        )


def evaluate(
    model_and_data: Annotated[
        list[str],
        Argument(
            metavar="[MODEL] DATA",
            help="A model's folder or OWNER/NAME[@REVISION] on the Hub; then a manifest or prepared folder.",
        ),
    ],
    as_json: options.Json = False,
    predictions: Annotated[
        Path | None, Option(help="Write each row's result to this JSON Lines file.")
    ] = None,
    checkpoints: Annotated[
        bool, Option("--checkpoints", help="Average the scores of the five best epochs, as the paper does.")
    ] = False,
    untrained: Annotated[
        bool, Option("--untrained", help="Score what `summarize` gives with no model. Leave MODEL out.")
    ] = False,
    headline: Annotated[
        bool | None, Option(help="With --untrained. The default writes headlines if DATA's titles are short.")
    ] = None,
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
    """Score a model's summaries and covers, or those of the pretrained models, beside the baselines."""
    *model, data = model_and_data
    if len(model) != (0 if untrained else 1):
        raise BadParameter("give MODEL DATA, or --untrained DATA")
    parts: dict[str, Any] = {
        "writer": writer,
        "chooser": chooser,
        "summarizer": summarizer,
        "image_text_model": image_text_model,
        "speech_model": speech_model,
        "speech_language": speech_language,
        "headline": headline,
    }
    if model and (given := [name for name, value in parts.items() if value is not None]):
        raise InputError(f"--{given[0].replace('_', '-')} goes with --untrained")
    if untrained and checkpoints:
        raise InputError("--checkpoints goes with a MODEL")
    changes, columns = options.changes(config, setting), options.column_names(column)
    from fastdims.runtime.distributed import process_group, rank
    from fastdims.training.evaluation import evaluate

    with process_group(device):
        common: dict[str, Any] = {"predictions": predictions, "columns": columns, "device": device}
        if untrained:
            report = _evaluate_untrained(Path(data), parts | changes, **common)
        else:
            report = evaluate(model[0], Path(data), changes, checkpoints=checkpoints, **common)
        if rank() == 0:
            print_report(report, as_json, _blocks)


def _evaluate_untrained(
    data: Path, parts: dict[str, Any], predictions: Path | None, columns: dict[str, str], device: str | None
) -> dict[str, Any]:
    from fastdims.summarizer import Summarizer
    from fastdims.summarizer.evaluation import evaluate_summarizer, has_headlines

    if parts["headline"] is None:
        parts["headline"] = parts["writer"] != "none" and has_headlines(data, columns)
    sampling = {key: parts.pop(key) for key in list(parts) if key.startswith("frames.")}
    report = evaluate_summarizer(
        Summarizer.untrained(device=device, **parts),
        data,
        frames=Settings().change(sampling).frames if sampling else None,
        predictions=predictions,
        columns=columns,
        device=device,
    )
    return report | {"headline": parts["headline"]}


def ablate(
    data: options.Data,
    test: Annotated[Path, Option(help="The data to score on.")],
    out: Annotated[Path, Option(help="The folder for the six models.")],
    valid: Valid = None,
    preset: options.Preset = None,
    epochs: Epochs = None,
    seed: int | None = None,
    backbone: options.Backbone = None,
    as_json: options.Json = False,
    config: options.Config = None,
    setting: options.Set = None,
    column: options.Columns = None,
    device: options.Device = None,
) -> None:
    """Train and score DIMS, the paper's four ablations and its PG baseline."""
    changes = options.changes(config, setting, epochs=epochs, seed=seed, backbone=backbone)
    from fastdims.runtime.distributed import process_group, rank
    from fastdims.training.ablation import ablate

    with process_group(device):
        columns = options.column_names(column)
        report = ablate(data, valid, test, out, changes, preset=preset, columns=columns, device=device)
        if rank() == 0:
            print_report(report, as_json, _blocks)


def _blocks(report: dict[str, Any]) -> Iterator[str]:
    yield f"{', '.join(_counts(report))}. In brackets, the 95% bootstrap interval."
    # R10@k is a rank among just 10 candidates.
    candidates = report["most_candidates"] if report["fewest_candidates"] == report["most_candidates"] else ""
    for title, headings in _HEADINGS.items():
        digits = 3 if title == "Covers" else 1
        rows = [
            [system, *(with_interval(**scores[name], digits=digits) for name in headings)]
            for system, scores in report["systems"].items()
            if headings.keys() <= scores.keys()
        ]
        if rows:
            yield table([title, *(heading.format(n=candidates) for heading in headings.values())], rows)


def _counts(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['rows']:,} rows"
    if report["cover_rows"]:
        fewest, most = report["fewest_candidates"], report["most_candidates"]
        among = f" among {fewest:,} to {most:,} candidates" if fewest != most else ""
        yield f"{report['cover_rows']:,} with a cover{among}"
    if report["unmatched_covers"]:
        yield f"{report['unmatched_covers']:,} whose cover matches no candidate"
    if report["skipped"]:
        yield f"{report['skipped']:,} skipped"
    if report.get("headline"):
        yield "written as headlines"
    if report.get("checkpoints", 1) > 1:
        yield f"mean of the {report['checkpoints']} best epochs"
