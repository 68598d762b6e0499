"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastdims.covers import CHOOSERS
from fastdims.errors import InputError
from fastdims.settings import DEFAULT_IMAGE_TEXT_MODEL, DEFAULT_SPEECH_MODEL, Section, Settings
from fastdims.writers import WRITERS

Data = Annotated[Path, Argument(help="A manifest (JSON Lines, JSON, CSV or TSV), or a prepared folder.")]
Preset = Annotated[str | None, Option(help="default or paper.")]
Config = Annotated[Path | None, Option(help="A TOML file of settings.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting; may be repeated.")]
Backbone = Annotated[str | None, Option(help="A timm model, an image-text model, or pixels.")]
Columns = Annotated[
    list[str] | None, Option("--column", metavar="FIELD=NAME", help="A column's name, as in content=story.")
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. The default is a GPU if there is one.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace the model in --out, once the new one is whole.")
]
Writer = Annotated[
    str | None, Option(metavar="|".join(WRITERS), help="The default is dims with --model, else auto.")
]
Chooser = Annotated[
    str | None,
    Option(metavar="|".join(CHOOSERS), help="Of covers. The default is dims with --model, else image-text."),
]
Summarizer = Annotated[
    str | None, Option(help="Write with this pretrained model: an encoder-decoder or an instruction model.")
]
ImageTextModel = Annotated[
    str | None, Option(help=f"Choose covers with this one; the default is {DEFAULT_IMAGE_TEXT_MODEL}.")
]
SpeechModel = Annotated[
    str | None, Option(help=f"Recognise speech with this Whisper; the default is {DEFAULT_SPEECH_MODEL}.")
]
SpeechLanguage = Annotated[
    str | None, Option(help="The language that is spoken, such as zh. By default it is recognised too.")
]
Transcript = Annotated[
    Path | None, Option(help="Subtitles or text; else the video's subtitles, else its speech.")
]
Headline = Annotated[bool, Option("--headline", help="Write a headline in place of a summary.")]
Aspects = Annotated[
    list[str] | None,
    Option("--aspect", metavar="W:H", help="Also crop the covers, as in 9:16; may be repeated."),
]


def changes(
    config: Path | None, assignments: list[str] | None, kind: type[Section] = Settings, /, **named: Any
) -> dict[str, Any]:
    """The file's settings, then --set, then the options that have their own names and were given."""
    from fastdims.io.config import read_changes

    given = {name: value for name, value in named.items() if value is not None}
    return read_changes(config, assignments or (), kind) | kind.flatten(given)


def column_names(assignments: list[str] | None) -> dict[str, str]:
    """The manifest's name for each field, from --column."""
    if wrong := [assignment for assignment in assignments or () if "=" not in assignment]:
        raise InputError(f"--column takes FIELD=NAME, as in content=story, not {wrong[0]!r}")
    return dict(assignment.split("=", 1) for assignment in assignments or ())
