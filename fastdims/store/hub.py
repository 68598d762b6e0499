"""Finds a model, in a folder or on the Hugging Face Hub."""

from pathlib import Path

from fastdims.errors import InputError


def model_folder(folder_or_hub_id: Path | str, files: list[str] | None = None) -> Path:
    """The folder of a model, fetched first if it is on the Hub.

    Args:
        folder_or_hub_id: A folder, or `owner/name`.
        files: Patterns of the files to fetch. The default is all.

    Returns:
        A folder on this machine.

    Example:
        >>> model_folder("owner/name", ["config.json"])
    """
    if (path := Path(folder_or_hub_id).expanduser()).exists():
        return path
    name = str(folder_or_hub_id)
    owner, _, model = name.partition("/")
    if not (owner and model) or "/" in model or Path(owner).exists():
        raise InputError(f"{name}: no such model folder")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:  # the hub and its HTTP client each raise their own
        raise InputError(f"{name}: no such model folder, and the hub gave {type(error).__name__}") from error
