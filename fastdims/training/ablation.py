"""The rows of the paper's Table 2 that are DIMS, a part of it, or its PG baseline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastdims.errors import InputError
from fastdims.runtime import distributed
from fastdims.runtime.progress import log
from fastdims.settings import Settings
from fastdims.training.evaluation import evaluate
from fastdims.training.loop import train

VARIANTS: dict[str, dict[str, bool | int]] = {
    "DIMS": {},
    "DIMS-textual summary": {"model.cover": False},
    "DIMS-cover frame": {"model.summary": False},
    "DIMS-G": {"model.global_attention": False},
    "DIMS-S": {"model.conditional_self_attention": False},
    # See et al. (2017): LSTMs with attention and a pointer, which is DIMS with no video.
    "PG": {"model.frame_feature_size": 0},
}


def ablate(
    data: Path,
    valid: Path | None,
    test: Path,
    out: Path,
    settings: Mapping[str, Any] | None = None,
    *,
    preset: str | None = None,
    columns: Mapping[str, str] | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Trains and scores each of `VARIANTS`. Called again, it resumes, and keeps the finished models.

    Args:
        data: A manifest or a prepared folder.
        valid: The data that picks the best epochs. None holds out 5% of `data`.
        test: The data to score on.
        out: The folder for the six models.
        settings: As for `train`, as are `preset`, `columns` and `device`.

    Returns:
        A report as `evaluate` gives, with a system for each variant, averaged over its best epochs.

    Example:
        >>> ablate(Path("train.jsonl"), None, Path("test.jsonl"), Path("runs"))["systems"]["DIMS-G"]
    """
    reports = {}
    if not test.exists():
        raise InputError(f"{test}: no such file")
    for name, switches in VARIANTS.items():
        log.info(f"{name}:")
        model, changes = out / name.lower().replace(" ", "-"), Settings.flatten(settings or {}) | switches
        train(data, valid, model, changes, preset=preset, columns=columns, device=device, keep_finished=True)
        reports[name] = evaluate(
            model, test, checkpoints=True, with_baselines=not switches, columns=columns, device=device
        )
        if not reports["DIMS"]["cover_rows"]:
            raise InputError("the ablations need rows with frames and a cover, to train on and to test on")
        distributed.barrier()
    baselines = {name: scores for name, scores in reports["DIMS"]["systems"].items() if name != "DIMS"}
    variants = {name: report["systems"]["DIMS"] for name, report in reports.items()}
    baselines["PG"] = variants.pop("PG")
    return reports["DIMS"] | {"systems": baselines | variants}
