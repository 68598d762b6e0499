"""The command that says what runs here."""

from typing import Annotated

from typer import Exit, Option

from fastdims.cli import options


def doctor(
    device: options.Device = None,
    again: Annotated[bool, Option("--again", help="Repeat the checks that are cached.")] = False,
) -> None:
    """Say what runs here, and on a GPU show the check of each kernel and graph."""
    import platform
    from importlib import metadata

    import torch

    from fastdims.runtime.device import pick_device

    chosen = pick_device(device)
    print(f"{'python':<14}{platform.python_version()} on {platform.platform()}")
    for package in ("fastdims", "torch", "triton", "av", "timm", "transformers"):
        version = next((found.version for found in metadata.distributions(name=package)), "not installed")
        print(f"{package:<14}{version}")
    on_gpu = chosen.type == "cuda"
    name = torch.cuda.get_device_name(chosen) if on_gpu else f"{torch.get_num_threads()} threads"
    print(f"{'device':<14}{chosen} ({name})")
    try:
        from fastdims.video import decode_path

        print(f"{'video':<14}{': '.join(decode_path())}")
    except ImportError as error:
        print(f"{'video':<14}cannot be read: {error}")
    from fastdims.native import cpu_path
    from fastdims.ops.trust import why_no_kernels
    from fastdims.runtime import verdicts
    from fastdims.training.selfcheck import rehearse, unused_kernels

    path = cpu_path()
    print(f"{'CPU kernels':<14}{f'none run: {path.reason}' if path.reason else path.name}")
    if cause := why_no_kernels(chosen):
        print(f"{'GPU kernels':<14}none run: {cause}")
    if not on_gpu:
        return
    if again:
        verdicts.forget(chosen)
    rehearse(chosen)
    for variable in ("FASTDIMS_KERNELS", "FASTDIMS_GRAPHS"):
        if (forced := verdicts.switch(variable)) is not None:
            print(f"{'unchecked':<14}{variable} is {'on' if forced else 'off'}")
    for subject, verdict in verdicts.consulted().items():
        print(f"{'check':<14}{subject}: {verdict}")
    if not cause and verdicts.switch("FASTDIMS_KERNELS") is None:
        for kernel in unused_kernels():
            print(f"{'check':<14}{kernel}: not used, as the default model's does not fit this card")
    raise Exit(int(any(verdict.fault for verdict in verdicts.consulted().values())))
