"""Imports point one way."""

import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A part may import only those after it.
ORDER = """
    __main__ __init__ cli demo concepts summarizer training writers covers inference store data copy_head
    speech backbones model nn ops native video io text runtime memory settings errors
""".split()  # noqa: SIM905


def imported(path):
    """What a file imports when it runs, at any depth."""
    tree = ast.parse(path.read_text("utf-8"))
    tree.body = [
        s for s in tree.body if not (isinstance(s, ast.If) and ast.unparse(s.test) == "TYPE_CHECKING")
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "part",
    sorted(
        p.stem for p in (ROOT / "fastdims").glob("*") if p.suffix == ".py" or (p / "__init__.py").exists()
    ),
)
def test_a_part_imports_only_those_below_it(part):
    files = [*ROOT.glob(f"fastdims/{part}.py"), *ROOT.glob(f"fastdims/{part}/**/*.py")]
    used = {name.split(".")[1] for file in files for name in imported(file) if name.startswith("fastdims.")}
    assert used <= set(ORDER[ORDER.index(part) :])


def test_the_kernels_import_only_torch_and_triton():
    used = {name.split(".")[0] for file in ROOT.glob("kernels/*/*.py") for name in imported(file)}
    assert used - sys.stdlib_module_names == {"fastdims_kernels", "torch", "triton"}
