"""Builds the CUDA frame extension where nvcc is present. The package's metadata is in pyproject.toml."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ARCHITECTURES = (80, 86, 89, 90)  # and PTX of the last, which the driver compiles for newer cards


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    in_home = shutil.which("nvcc", path=Path(home, "bin")) if home else None
    return (in_home or shutil.which("nvcc")) if sys.platform == "linux" else None


def library_folders(nvcc: str) -> list[Path]:
    """Where the toolkit keeps the CUDA runtime. nvcc may be a wrapper script, so ask it."""
    plan = subprocess.run([nvcc, "--dryrun", "-c", "x.cu"], capture_output=True, text=True, check=True).stderr
    return [Path(top, name) for top in re.findall(r"^#\$ TOP=(.*)$", plan, re.M) for name in ("lib64", "lib")]


def escaped(path: Path | str) -> str:
    return re.sub(r"([$ :])", r"$\1", str(Path(path).resolve()))


def command(*words: object) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


class BuildWithNinja(build_ext):
    def build_extension(self, extension: Extension) -> None:
        import ninja
        import pybind11

        compiler = shlex.split(os.environ.get("CXX", "c++"))
        common = ["-std=c++17", "-O3"]
        host = ["-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
        includes = [f"-I{folder}" for folder in (pybind11.get_include(), sysconfig.get_path("include"))]
        targets = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in ARCHITECTURES]
        targets.append(f"-gencode=arch=compute_{ARCHITECTURES[-1]},code=compute_{ARCHITECTURES[-1]}")
        cuda = [NVCC, *common, *targets, "--use_fast_math", "--threads=0", f"-Xcompiler={','.join(host)}"]
        # The runtime is linked statically and kept private, so it cannot clash with the one that torch loads.
        libraries = [f"-L{folder}" for folder in library_folders(NVCC)]
        libraries += ["-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL", "-s"]
        objects = {Path(source).name + ".o": Path(source) for source in extension.sources}
        headers = " ".join(map(escaped, extension.depends))
        lines = [
            f"rule cpp\n  command = {command(*compiler, *common, *host, *includes)} -c $in -o $out",
            f"rule cu\n  command = {command(*cuda)} -c $in -o $out",
            f"rule link\n  command = {command(*compiler)} -shared $in {command(*libraries)} -o $out",
            *(
                f"build {name}: {path.suffix[1:]} {escaped(path)} | {headers}"
                for name, path in objects.items()
            ),
            f"build {escaped(self.get_ext_fullpath(extension.name))}: link {' '.join(objects)}",
        ]
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        subprocess.run([shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)


NVCC = find_nvcc()
FRAMES = Extension(
    "fastdims.video._frames",
    sources=["csrc/bindings.cpp", "csrc/convert.cu"],
    depends=["csrc/blocks.cuh", "csrc/convert.h", "csrc/pixels.cuh"],
)

setup(ext_modules=[FRAMES] if NVCC else [], cmdclass={"build_ext": BuildWithNinja})
