"""Builds the native extensions. The package's metadata is in pyproject.toml.

Each is optional: where it cannot be built the install goes on, and fastdims does that work in PyTorch.
FASTDIMS_SKIP_CUDA_BUILD=1 leaves out the CUDA frame extension. FASTDIMS_INSTRUCTION_SETS lists the builds of
the CPU kernels to make, as in "avx2,avx512", or none if it is empty. CXXFLAGS is added to their commands.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

GPU_ARCHITECTURES = (80, 86, 89, 90)  # and PTX of the last, which the driver compiles for newer cards

# The CPU kernels are built once for each instruction set, as separate modules. In one library, the linker
# could keep the AVX-512 copy of a shared inline function for all of them.
INSTRUCTION_FLAGS = {
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
    "avx2": ["-mavx2", "-mfma"],
    "neon": [],
    "sse2": [],  # only for tests: it has the vectors of NEON
}
INSTRUCTION_SETS = {"x86_64": "avx512,avx2", "aarch64": "neon", "arm64": "neon"}

COMPILER = shlex.split(os.environ.get("CXX", "c++"))
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]


def output_of(*command: str) -> str:
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    return finished.stdout + finished.stderr


def python_includes() -> list[str]:
    import pybind11

    return [f"-I{folder}" for folder in (pybind11.get_include(), sysconfig.get_path("include"))]


class NinjaExtension(Extension):
    """An optional extension that gives its own commands."""

    def __init__(self, name: str, sources: list[Path], headers: list[Path]) -> None:
        super().__init__(name, sorted(map(str, sources)), depends=sorted(map(str, headers)), optional=True)

    def compile_command(self, source: Path) -> list[str]:
        raise NotImplementedError

    def link_flags(self) -> list[str]:
        raise NotImplementedError


class FrameExtension(NinjaExtension):
    """Converts video frames on a GPU."""

    def __init__(self, nvcc: str) -> None:
        folder = Path("csrc")
        sources = [*folder.glob("*.cpp"), *folder.glob("*.cu")]
        super().__init__("fastdims.video._frames", sources, [*folder.glob("*.h"), *folder.glob("*.cuh")])
        self.nvcc = nvcc

    def compile_command(self, source: Path) -> list[str]:
        if source.suffix == ".cpp":
            return [*COMPILER, "-std=c++17", "-O3", *HOST_FLAGS, *python_includes()]
        host = f"-Xcompiler={','.join(HOST_FLAGS)}"
        return [self.nvcc, "-std=c++17", "-O3", *self._targets(), "--use_fast_math", "--threads=0", host]

    def link_flags(self) -> list[str]:
        # nvcc may be a wrapper script, so ask it where its toolkit is.
        toolkits = re.findall(r"^#\$ TOP=(.*)$", output_of(self.nvcc, "--dryrun", "-c", "x.cu"), re.M)
        folders = [f"-L{Path(toolkit, name)}" for toolkit in toolkits for name in ("lib64", "lib")]
        # The runtime is linked statically and kept private, so it cannot clash with the one that torch loads.
        return [*folders, "-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL", "-s"]

    def _targets(self) -> list[str]:
        """Those of `GPU_ARCHITECTURES` that this nvcc knows. Before 11.8 it lacks the last two."""
        known = output_of(self.nvcc, "--list-gpu-code").split()
        built = [sm for sm in GPU_ARCHITECTURES if f"sm_{sm}" in known]
        if not built:
            raise CompileError(f"{self.nvcc} compiles for none of the architectures {GPU_ARCHITECTURES}")
        targets = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in built]
        return [*targets, f"-gencode=arch=compute_{built[-1]},code=compute_{built[-1]}"]


class CpuExtension(NinjaExtension):
    """The CPU kernels, for one instruction set."""

    def __init__(self, instruction_set: str) -> None:
        folder = Path("csrc/cpu")
        super().__init__(
            f"fastdims.native._{instruction_set}", [*folder.glob("*.cpp")], [*folder.glob("*.h")]
        )
        self.instruction_set = instruction_set
        self.extra_flags = shlex.split(os.environ.get("CXXFLAGS", ""))

    def compile_command(self, source: Path) -> list[str]:
        flags = ["-O2", "-ffp-contract=fast", "-fno-math-errno", "-finline-limit=1000"]
        if source.name == "bindings.cpp":
            flags = ["-O1", f"-DFASTDIMS_MODULE=_{self.instruction_set}", *python_includes()]
        return [
            *COMPILER,
            "-std=c++20",
            *HOST_FLAGS,
            *INSTRUCTION_FLAGS[self.instruction_set],
            *flags,
            *self.extra_flags,
        ]

    def link_flags(self) -> list[str]:
        system = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-pthread", "-ldl"]
        return [*system, *self.extra_flags]


def ninja_path(path: Path | str) -> str:
    return re.sub(r"([$ :])", r"$\1", str(Path(path).resolve()))


def ninja_command(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def ninja_file(extension: NinjaExtension, library: Path) -> str:
    objects = {f"{Path(source).name}.o": Path(source) for source in extension.sources}
    link = f"{ninja_command(COMPILER)} -shared $in {ninja_command(extension.link_flags())} -o $out"
    lines = ["rule compile", "  command = $compiler -MD -MF $out.d -c $in -o $out", "  depfile = $out.d"]
    lines += ["rule link", f"  command = {link}"]
    for name, source in objects.items():
        lines.append(f"build {name}: compile {ninja_path(source)}")
        lines.append(f"  compiler = {ninja_command(extension.compile_command(source))}")
    lines.append(f"build {ninja_path(library)}: link {' '.join(objects)}")
    return "\n".join(lines) + "\n"


class BuildWithNinja(build_ext):
    def build_extension(self, extension: NinjaExtension) -> None:
        import ninja

        library = Path(self.get_ext_fullpath(extension.name))
        folder = Path(self.build_temp, extension.name)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            (folder / "build.ninja").write_text(ninja_file(extension, library))
            subprocess.run([shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)
        except (OSError, subprocess.CalledProcessError, CompileError) as error:
            library.unlink(missing_ok=True)  # an earlier build's must not be installed in its stead
            raise CompileError(str(error)) from error  # a warning, since the extension is optional


def frame_extensions() -> list[NinjaExtension]:
    if sys.platform != "linux" or os.environ.get("FASTDIMS_SKIP_CUDA_BUILD", "0") not in ("", "0"):
        return []
    home = os.environ.get("CUDA_HOME")
    nvcc = (shutil.which("nvcc", path=Path(home, "bin")) if home else None) or shutil.which("nvcc")
    return [FrameExtension(nvcc)] if nvcc else []


def cpu_extensions() -> list[NinjaExtension]:
    names = os.environ.get("FASTDIMS_INSTRUCTION_SETS", INSTRUCTION_SETS.get(platform.machine(), ""))
    return [CpuExtension(name) for name in names.split(",") if name]


setup(ext_modules=[*cpu_extensions(), *frame_extensions()], cmdclass={"build_ext": BuildWithNinja})
