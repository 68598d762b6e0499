"""The compiled CPU kernels of csrc/cpu: one module for each instruction set, of which the best is loaded."""

from fastdims.native.library import CpuPath, call, cpu_path, instruction_sets, is_loaded, use_instruction_set

__all__ = ["CpuPath", "call", "cpu_path", "instruction_sets", "is_loaded", "use_instruction_set"]
