"""Finds a model, in a folder or on the Hugging Face Hub, and uploads one."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fastdims.errors import InputError

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo

CARD = "README.md"


def at_revision(folder_or_hub_id: Path | str, revision: str | None) -> Path | str:
    """The name of a Hub model at a branch, tag or commit, as every route takes it.

    Example:
        >>> at_revision("owner/name", "v1")
        'owner/name@v1'
    """
    if revision is None:
        return folder_or_hub_id
    if Path(folder_or_hub_id).expanduser().exists():
        raise InputError(f"{folder_or_hub_id} is a folder, and only a model on the Hub has revisions")
    if "@" in str(folder_or_hub_id):
        raise InputError(f"{folder_or_hub_id} already names a revision")
    return f"{folder_or_hub_id}@{revision}"


def model_folder(folder_or_hub_id: Path | str, files: list[str] | None = None) -> Path:
    """The folder of a model, fetched first if it is on the Hub.

    Args:
        folder_or_hub_id: A folder, `owner/name` or `owner/name@revision`.
        files: Patterns of the files to fetch. The default is all.

    Returns:
        A folder on this machine.

    Example:
        >>> model_folder("owner/name", ["config.json"])
    """
    if (path := Path(folder_or_hub_id).expanduser()).exists():
        return path
    name = str(folder_or_hub_id)
    repository, _, revision = name.partition("@")
    owner, _, model = repository.partition("/")
    if not (owner and model) or "/" in model or Path(owner).exists():
        raise InputError(f"{name}: no such model folder")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=files))
    except Exception as error:  # the hub and its HTTP client each raise their own
        raise InputError(f"{name}: no such model folder, and the hub gave {type(error).__name__}") from error


def push(
    repo_id: str,
    files: Mapping[str, bytes],
    *,
    card: Callable[[str], str],
    private: bool,
    revision: str | None,
    commit_message: str,
    token: str | None,
) -> "CommitInfo":
    """Uploads files in one commit. The arguments are those of `DIMS.push_to_hub`, and these.

    Args:
        files: Their content by name.
        card: Gives the model card for the repository's full name. A card that is already there stays.
    """
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi(token=token, library_name="fastdims")
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if revision and not revision.startswith("refs/"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    if not api.file_exists(repo_id, CARD, revision=revision):
        files = {**files, CARD: card(repo_id).encode()}
    operations = [CommitOperationAdd(name, content) for name, content in files.items()]
    return api.create_commit(repo_id, operations, commit_message=commit_message, revision=revision)
