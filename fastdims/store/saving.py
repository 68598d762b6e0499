"""Which files of a folder are a model's, and how one model takes the place of another."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open

from fastdims.errors import InputError
from fastdims.io.files import peek_json
from fastdims.io.migrations import model_kind
from fastdims.io.outputs import Inputs, Outputs, files_in
from fastdims.store.layout import (
    BACKBONE,
    CONFIG,
    FILES,
    LAST_CHECKPOINT,
    RUN,
    SUMMARIZER_FOLDER,
    WEIGHTS,
    epoch_file,
)

_TRANSFORMERS_FILES = re.compile(
    r"(|generation_|tokenizer_)config\.json|(tokenizer|special_tokens_map|added_tokens|vocab)\.json"
    r"|(merges|vocab)\.txt|(spiece|tokenizer|sentencepiece\.bpe)\.model|(source|target)\.spm"
    r"|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


def model_outputs(folder: Path | str, inputs: Inputs = (), together: bool = False) -> Outputs:
    """The `Outputs` of a model's folder, which own the model or run that it holds, of any version."""
    outputs = Outputs(folder, "model", inputs, together=together)
    outputs.adopt(_files_of_the_model(outputs.folder), even_if_recorded=True)
    return outputs


def held_kind(folder: Path) -> str | None:
    """The kind of the model or unfinished run that a folder holds, if any."""
    return model_kind(peek_json(folder / CONFIG)) or ("dims" if _run_record(folder) else None)


def occupied(folder: Path) -> InputError:
    """The error for a folder that holds a model or a run which is not to be replaced."""
    if _run_record(folder).get("finished") is False:
        return InputError(
            f"{folder} holds an unfinished run of other data or settings; repeat those, or --overwrite"
        )
    return InputError(f"{folder} already holds a model; choose another folder, or pass --overwrite")


@contextmanager
def saving_model(
    folder: Path | str, kind: str, mode: Literal["new", "overwrite", "update"] = "new", inputs: Inputs = ()
) -> Iterator[Path]:
    """Holds a folder's lock while a model is made, and puts the model there once it is whole.

    Args:
        folder: Where the model is to be.
        kind: `dims` or `concepts`.
        mode: What may happen to a model or run that the folder holds. `new` refuses it at once. `overwrite`
            removes it. `update` takes only one of the same kind, and keeps the files that are not written.
        inputs: Files that the job reads.

    Yields:
        An empty folder to write the model's files to.

    Example:
        >>> with saving_model("model", "concepts", "overwrite") as staged:
        ...     write_model(staged, "concepts", header, weights)
    """
    with model_outputs(folder, inputs) as outputs:
        held = held_kind(outputs.folder)
        if held and mode != "overwrite" and (mode, held) != ("update", kind):
            raise occupied(outputs.folder)
        if mode == "update":
            outputs.check(CONFIG, WEIGHTS)
        else:
            outputs.check(*names_of(outputs.folder, kind))
        with outputs.staging() as staged:
            yield staged
            put_in_place(outputs, staged, remove_others=mode != "update")


def names_of(folder: Path, kind: str) -> list[str]:
    """The files that a model of this kind in the folder would write, or would be read with."""
    names = [name for name in FILES[kind] if "*" not in name]
    return names + (_summarizer_files(folder) if kind == "concepts" else [])


def put_in_place(outputs: Outputs, staged: Path, remove_others: bool = True) -> None:
    """Moves a whole model from `staged` into the folder. If a kill stops it, a second call completes it."""
    # The folder has no config while it holds files of both models, so a mixture can never be opened.
    order = {WEIGHTS: 0, CONFIG: 2, RUN: 3}
    names = sorted(files_in(staged), key=lambda name: order.get(name, 1))
    outputs.check(*names)
    if WEIGHTS in names:
        others = set(outputs.names()) - set(names) if remove_others else ()
        outputs.remove(CONFIG, *others)
    outputs.move_in(staged, names)


def _files_of_the_model(folder: Path) -> list[str]:
    kind, run = held_kind(folder), _run_record(folder)
    names = names_of(folder, kind) if kind in FILES else []
    if "recipe" not in _metadata(folder / BACKBONE):  # not every model has one
        names = [name for name in names if name != BACKBONE]
    if run.get("finished"):
        names += [RUN, LAST_CHECKPOINT, *map(epoch_file, run.get("best", ()))]
    elif run:
        # The epoch after the checkpoint's may have been written too.
        names += [RUN, LAST_CHECKPOINT, *map(epoch_file, range(1, _epochs_done(folder) + 2))]
    return names


def _run_record(folder: Path) -> dict:
    record = peek_json(folder / RUN)
    return record if {"format_version", "identity"} <= record.keys() else {}


def _epochs_done(folder: Path) -> int:
    with suppress(KeyError, TypeError, ValueError):
        return len(json.loads(_metadata(folder / LAST_CHECKPOINT)["run"])["position"]["epochs"])
    return 0


def _metadata(path: Path) -> dict[str, str]:
    with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
        return file.metadata() or {}
    return {}


def _summarizer_files(folder: Path) -> list[str]:
    files = (folder / SUMMARIZER_FOLDER).glob("*")
    return [f"{SUMMARIZER_FOLDER}/{file.name}" for file in files if _TRANSFORMERS_FILES.fullmatch(file.name)]
