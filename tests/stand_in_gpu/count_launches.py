"""On the stand-in, prints how many kernels a training step of the default preset launches at batch 48.

Triton's kernels are counted and not compiled. cuBLAS's are not seen; `bench.launches` counts those too.
"""

import os
from pathlib import Path

import triton

from bench.workloads import of_preset, optimizer_of
from fastdims import DIMS
from fastdims.training.step import TrainingStep
from tests.stand_in_gpu.run import COUNTS


def launches_by_torch():
    launches, *_ = COUNTS.unpack(Path(os.environ["STAND_IN_GPU_COUNTS"]).read_bytes())
    return launches


def main():
    by_triton = []
    triton.KernelInterface.__getitem__ = lambda kernel, _: lambda *_, **__: by_triton.append(kernel)
    workload = of_preset("default", rows=48)
    step, batch = TrainingStep(DIMS(workload.config), optimizer_of(workload), "cuda"), workload.batch()
    step(batch)
    [recording] = step._run._recordings.values()
    before = launches_by_torch() + len(by_triton)
    list(step._step(recording.batch))
    print(launches_by_torch() + len(by_triton) - before)


if __name__ == "__main__":
    main()
