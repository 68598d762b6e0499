"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastdims.errors import InputError
from fastdims.settings import Section, Settings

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
