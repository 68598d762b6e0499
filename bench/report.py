"""Writes the benchmarks' results into docs/results.md as tables, and draws docs/speedups.svg.

python -m bench.report [RESULTS.json ...]
"""

import json
import math
import re
import sys
from html import escape
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
CHARTED = ("training step", "epoch", "beam search", "pointer loss", "video to result")

Results = dict[str, Any]


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def _memory(result: Results) -> str:
    return "" if result["peak_bytes"] is None else f"{result['peak_bytes'] / 2**20:,.0f}"


def our_seconds(case: Results) -> float:
    """On a GPU, an op's time as a CUDA graph, which is how the model runs it."""
    return min(case[name]["seconds"] for name in ("fastdims", "graphed") if name in case)


def rival(case: Results) -> str:
    """The faster form of the strong baseline."""
    return min(
        (name for name in ("eager", "compiled") if name in case), key=lambda name: case[name]["seconds"]
    )


def speedup(case: Results, other: str) -> float:
    return case[other]["seconds"] / our_seconds(case)


def compared(results: Results) -> dict[str, Results]:
    return {name: case for name, case in results["cases"].items() if {"fastdims", "eager"} <= case.keys()}


def table(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    ceilings = results["ceilings"]
    lines = [
        f"### {results['hardware']}",
        "",
        f"{results['precision']}; {versions}. Measured ceilings: "
        f"{ceilings['operations'] / 1e9:,.0f} GFLOP/s and {ceilings['bytes'] / 1e9:,.0f} GB/s.",
        "",
        "| Case | fastdims | Strong baseline | Speed-up | Others | Peak MiB, ours / its | Ours / floor |",
        "|---|--:|--:|--:|---|--:|--:|",
    ]
    for name, case in compared(results).items():
        ours, best = case["fastdims"], case[rival(case)]
        others = [other for other in case if other not in ("fastdims", "graphed", "eager", "compiled")]
        cells = [
            name,
            _time(our_seconds(case)),
            _time(best["seconds"]) + (" (compiled)" if rival(case) == "compiled" else ""),
            f"**{speedup(case, rival(case)):.1f}x**",
            ", ".join(f"{other} {speedup(case, other):.1f}x" for other in others),
            f"{_memory(ours)} / {_memory(best)}",
            f"{our_seconds(case) / ours['floor_seconds']:.1f}" if ours["floor_seconds"] else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(machines: list[Results]) -> str:
    """A bar for each whole job, with a line where the baseline is."""
    rows: list[tuple[str, float | None]] = []
    for results in machines:
        rows.append((f"Times as fast as tuned PyTorch on {results['hardware']}", None))
        rows += [
            (name, speedup(case, rival(case)))
            for name, case in compared(results).items()
            if name.startswith(CHARTED)
        ]
    left, unit = 250, 400 / math.ceil(max((ratio for _, ratio in rows if ratio), default=1))
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for index, (name, ratio) in enumerate(rows):
        y = 24 * index + 24
        if ratio is None:
            parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(name)}</text>')
            continue
        parts += [
            f'<text x="{left - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left}" y="{y - 13}" width="{ratio * unit:.0f}" height="17" fill="#2f6fb0"/>',
            f'<path d="M{left + unit:.0f} {y - 16}v24" stroke="#e8a33d" stroke-width="2"/>',
            f'<text x="{left + ratio * unit + 6:.0f}" y="{y}">{ratio:.1f}x</text>',
        ]
    frame = f'width="710" height="{24 * len(rows) + 20}" font-family="sans-serif" font-size="13"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>\n' + "\n".join(parts) + "\n</svg>\n"


def write(sources: list[Path], docs: Path) -> None:
    machines = [
        results
        for path in sources
        if "cases" in (results := json.loads(path.read_text())) and "ceilings" in results
    ]
    page, tables = docs / "results.md", "\n\n".join(map(table, machines))
    marked = re.compile(r"(<!-- results -->\n).*(<!-- end of results -->)", re.DOTALL)
    page.write_text(
        marked.sub(lambda found: f"{found[1]}{tables}\n{found[2]}", page.read_text("utf-8")), "utf-8"
    )
    (docs / "speedups.svg").write_text(chart(machines), "utf-8")


if __name__ == "__main__":
    write([*map(Path, sys.argv[1:])] or sorted((ROOT / "bench" / "results").glob("*.json")), ROOT / "docs")
