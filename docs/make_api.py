"""Writes api.md from the docstrings of the public names.

python -m docs.make_api
"""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ["fastdims", "fastdims.ops", "fastdims.nn", "fastdims.video", "fastdims.concepts"]
"""Each name in their `__all__` is public, and so are these."""
DEEP_NAMES = [
    "fastdims.training.loop.train",
    "fastdims.training.evaluation.evaluate",
    "fastdims.training.dataset.ManifestDataset",
    "fastdims.training.dataset.collate",
    "fastdims.training.dataset.collate_for_trainer",
    "fastdims.training.lightning.LightningDIMS",
    "fastdims.training.step.TrainingStep",
    "fastdims.model.export.export_encoder",
    "fastdims.model.export.export_decoder_step",
    "fastdims.model.export.to_onnx",
    "fastdims.model.predictor.Predictor",
    "fastdims.model.batch.Batch",
    "fastdims.settings.OptimizerSettings",
    "fastdims.settings.SearchSettings",
    "fastdims.data.manifest.Row",
    "fastdims.summarizer.result.Result",
    "fastdims.summarizer.evaluation.evaluate_summarizer",
    "fastdims.speech.Transcriber",
    "fastdims.covers.cover.Cover",
    "fastdims.covers.cropping.Aspect",
    "fastdims.covers.cropping.crop_boxes",
    "fastdims.memory.tune_memory",
]
_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?:(?: +.*)?\n)*)", re.MULTILINE
)


def public_names() -> dict[str, dict[str, Any]]:
    """Each section's objects, by their full names."""
    sections = {
        package: [f"{package}.{name}" for name in import_module(package).__all__] for package in PACKAGES
    }
    sections["Training, settings and results"] = DEEP_NAMES
    return {title: {name: _find(name) for name in names} for title, names in sections.items()}


def page() -> str:
    parts = ["# API reference", "`python -m docs.make_api` writes this page from the docstrings."]
    for title, objects in public_names().items():
        parts.append(f"## {title}")
        for name, value in objects.items():
            parts += [f"### `{name}`", *_entry(name.rpartition(".")[2], value)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _find(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(module), attribute)


def _entry(name: str, value: Any) -> Iterator[str]:
    if inspect.isfunction(value):
        yield from (_signature(name, value), _markdown(value.__doc__))
        return
    if not (inspect.isclass(value) and value.__module__.startswith("fastdims")):
        yield f"A type: `{value}`".replace("typing.", "")
        return
    if "__init__" in vars(value) and not dataclasses.is_dataclass(value):
        yield _signature(name, value.__init__)
    source = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    yield _markdown(ast.get_docstring(source))
    yield "\n".join(_fields(source))
    for attribute, member in vars(value).items():
        member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        is_public = attribute == "__call__" or not attribute.startswith("_")
        if is_public and inspect.isfunction(member) and member.__doc__:
            is_property = isinstance(vars(value)[attribute], property)
            yield f"#### `{name}.{attribute}`"
            yield "" if is_property else _signature(attribute, member)
            yield _markdown(member.__doc__)


def _signature(name: str, function: Any) -> str:
    """As the source has it, which does not depend on the versions of Python and torch."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    arguments = definition.args
    arguments.args = [argument for argument in arguments.args if argument.arg not in ("self", "cls")]
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    call = textwrap.fill(f"{name}({ast.unparse(arguments)})", width=110, subsequent_indent="    ")
    return f"```python\n{call}\n```"


def _fields(definition: ast.ClassDef) -> Iterator[str]:
    """Those with a docstring under them, as a list."""
    for field, after in pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
            yield f"- `{ast.unparse(field.target)}`: {' '.join(after.value.value.split())}"


def _markdown(docstring: str | None) -> str:
    def section(found: re.Match) -> str:
        title, body = found[1], textwrap.dedent(found[2]).strip()
        if title.startswith("Example"):
            return f"```python\n{body}\n```\n\n"
        if title in ("Returns", "Yields"):
            return f"{title}: {' '.join(body.split())}\n\n"
        items = (item.partition(":") for item in re.split(r"\n(?=\S)", body))
        return "".join(f"- `{name}`: {' '.join(text.split())}\n" for name, _, text in items) + "\n"

    return _SECTION.sub(section, inspect.cleandoc(docstring or "") + "\n").strip()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
