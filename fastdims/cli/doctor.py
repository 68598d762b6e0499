"""The command that says what runs here."""

from typer import Exit

from fastdims.cli import options


def doctor(device: options.Device = None) -> None:
    """Say what runs here, and on a GPU check each kernel."""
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
    if not on_gpu:
        print(f"{'kernels':<14}not checked: without a GPU every op takes its PyTorch path")
        return
    from fastdims.training.selfcheck import check_kernels

    failed = False
    for kernel, fault in check_kernels(chosen):
        print(f"{'kernel':<14}{kernel}: {'ok' if fault is None else f'FAILED: {fault}'}")
        failed |= fault is not None
    raise Exit(int(failed))
