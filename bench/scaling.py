"""Time and peak memory of `prepare` and of the start of `train`, on generated rows of the paper's sizes.

python -m bench.scaling SCRATCH [--rows 18000 180000]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SOURCE_WORDS, TITLE_WORDS, LEXICON = 97, 11, 60_000
FEATURE_FILES = 2000
"""Rows take them in turn. That is more than a shard has rows, so each row's features are read and stored."""

FIRST_STEP = """
import os, sys
from fastdims.cli import main
from fastdims.training.step import TrainingStep

step = TrainingStep.__call__
TrainingStep.__call__ = lambda *arguments: (step(*arguments).item(), os._exit(0))
main(sys.argv[1:])
"""


def write_manifest(path: Path, rows: int, features: bool) -> None:
    """Words of six random letters, with Zipf's frequencies."""
    random = np.random.default_rng(0)
    words = np.array(["".join(map(chr, codes)) for codes in random.integers(97, 123, (LEXICON, 6))])
    cumulative = np.cumsum(1 / np.arange(1, LEXICON + 1))
    with path.open("w", encoding="utf-8") as file:
        for number in range(rows):
            drawn = words[np.searchsorted(cumulative, random.random(SOURCE_WORDS) * cumulative[-1])].tolist()
            row = {"id": number, "content": " ".join(drawn), "title": " ".join(drawn[:TITLE_WORDS])}
            if features:
                row |= {"features": f"{number % FEATURE_FILES}.npy", "cover_index": number % 10}
            file.write(json.dumps(row) + "\n")


def measure(*arguments: object) -> str:
    """Wall time, and the peak resident memory of the largest process."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {arguments}")
    return f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1024:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a folder with 45 kB free for each row")
    parser.add_argument("--rows", type=int, nargs="+", default=[18_000, 180_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder, random = Path(scratch), np.random.default_rng(0)
        for number in range(min(FEATURE_FILES, max(options.rows))):
            np.save(folder / f"{number}.npy", random.random((10, 2048), np.float32).astype(np.float16))
        print(
            "| Data | Rows | `prepare` | `prepare` again | `train` to its first step |\n|---|---|---|---|---|"
        )
        for features in (False, True):
            for rows in options.rows:
                write_manifest(manifest := folder / "rows.jsonl", rows, features)
                prepare = "-m", "fastdims", "prepare", manifest, "--out", (out := folder / "prepared")
                train = "-c", FIRST_STEP, "train", out, "--out", folder / "model", "--overwrite"
                cells = measure(*prepare), measure(*prepare), measure(*train)
                print(f"| {'Text and features' if features else 'Text'} | {rows:,} | {' | '.join(cells)} |")
                shutil.rmtree(out)


if __name__ == "__main__":
    main()
