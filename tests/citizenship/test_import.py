import subprocess
import sys
from importlib.resources import files

SCRIPT = """
import sys, torch
before = set(sys.modules)
import fastdims.nn
fastdims.patch(torch.nn.Linear(1, 1))
x = torch.ones(1, 2, 8, requires_grad=True)
fastdims.nn.AdditiveAttention(8, 8)(x, x)[0].sum().backward()
print(*set(sys.modules) - before)
"""


def test_the_modules_load_nothing_but_torch():
    loaded = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages <= {"fastdims", "torch"}
    assert "torch._dynamo" not in loaded  # a second by itself
    parts = {name.split(".")[1] for name in loaded if name.startswith("fastdims.")}
    assert parts <= {"errors", "native", "nn", "ops", "runtime", "settings"}


def test_the_package_is_marked_as_typed():
    assert files("fastdims").joinpath("py.typed").is_file()
