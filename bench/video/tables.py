"""Print the tables of docs/video.md: `python -m bench.video.tables bench/results/video.json`."""

import json
import sys
from pathlib import Path

from bench.video.readers import PEERS


def row(case, results):
    ours, peers = results["fastdims"], [results[name] for name in PEERS if name in results]
    wall, cpu = (min(peer[kind] for peer in peers) for kind in ("seconds", "cpu_seconds"))
    times = [
        f"{1000 * results[name]['seconds']:.0f}" if name in results else "" for name in (*PEERS, "fastdims")
    ]
    cells = [case, *times, f"{wall / ours['seconds']:.2f}x", f"{cpu / ours['cpu_seconds']:.2f}x"]
    if near := results.get("tolerance"):
        cells += [f"{1000 * near['seconds']:.0f}", f"{wall / near['seconds']:.1f}x"]
    return cells


def main(path):
    tables = {}
    for name, results in json.loads(Path(path).read_text())["cases"].items():
        job, case = name.split(": ")
        tables.setdefault(job, []).append(row(case, results))
    for job, rows in tables.items():
        head = ["Clip", *PEERS, "fastdims", "Wall", "CPU", "Tolerance", "Wall"][: len(rows[0])]
        lines = [head, ["---"] + ["--:"] * (len(head) - 1), *rows]
        print(job, *(f"| {' | '.join(cells)} |" for cells in lines), "", sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
