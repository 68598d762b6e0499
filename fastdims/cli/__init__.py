"""The command line: arguments and printing only. Commands import torch when they run, not before."""

import io
import logging
import os
import sys
from collections.abc import Sequence

import typer

from fastdims.cli import concepts, corpus, doctor, models, summarize
from fastdims.errors import InputError
from fastdims.memory import tune_memory
from fastdims.runtime.progress import log

_OUT_OF_MEMORY = (
    "the GPU ran out of memory; with --set, lower batch_size (in training), source_length or count "
    "(of frames), or use --device cpu"
)

app = typer.Typer(
    help="A summary and a cover frame from a news article and its video.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    summarize.demo,
    summarize.summarize,
    corpus.download,
    corpus.prepare,
    models.train,
    models.evaluate,
    models.ablate,
    doctor.doctor,
):
    app.command()(command)
app.add_typer(concepts.app, name="concepts")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar replaces stderr while it shows.
        print(record.getMessage(), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. Whatever a user can put right ends as one line and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot otherwise take Chinese
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    tune_memory()
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # as ever, but Triton 3.9 warns unless it is told
    if not log.handlers:
        log.addHandler(_Notes())
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        sys.exit(app(args=arguments, prog_name="fastdims", standalone_mode=False) or 0)
    except typer.TyperException as error:
        message = getattr(error, "format_message", error.__str__)()
        print(message if message.startswith("Usage:") else f"error: {message}", file=sys.stderr)
        sys.exit(2)
    except (InputError, OSError) as error:
        named = isinstance(error, OSError) and error.filename and error.strerror
        message = f"{error.filename}: {error.strerror}" if named else str(error)  # type: ignore[union-attr]
        print("error:", " ".join(message.split("\n")), file=sys.stderr)
        sys.exit(1)
    except RuntimeError as error:
        if "out of memory" not in str(error):  # torch and CUDA each have their own class for it
            raise
        print(f"error: {_OUT_OF_MEMORY}", file=sys.stderr)
        sys.exit(1)
