"""Wall times of the commands and of `Summarizer`, on real articles and videos.

python -m bench.commands MODEL ARTICLES.jsonl VIDEO...
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from fastdims import Summarizer
from fastdims.data.manifest import Row, read_manifest
from fastdims.files import json_line

COPIES = 8
"""Of each video, under its own name so that each is decoded."""


def seconds(job: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return median(times)


def command(*arguments: object, repeats: int = 1) -> float:
    line = [sys.executable, "-m", "fastdims", *map(str, arguments)]
    return seconds(lambda: subprocess.run(line, check=True, capture_output=True), repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one that was trained with video")
    parser.add_argument("articles", type=Path)
    parser.add_argument("videos", type=Path, nargs="+")
    options = parser.parse_args()
    rows = [row for row in read_manifest(options.articles) if isinstance(row, Row)]
    texts, model, video = [row.content for row in rows], options.model, options.videos[0]
    with tempfile.TemporaryDirectory() as scratch:
        folder, lines = Path(scratch), []
        for number, (row, file) in enumerate(zip(cycle(rows), options.videos * COPIES)):
            (link := folder / f"{number}{file.suffix}").symlink_to(file.resolve())
            lines.append(json_line({"content": row.content, "title": row.title, "video": link.name}))
        (manifest := folder / "rows.jsonl").write_text("".join(lines), "utf-8")
        (article := folder / "article.txt").write_text(texts[0], "utf-8")

        print(f"--help: {command('--help', repeats=5):.2f} s")
        single = "summarize", "--article", article, "--model", model
        print(f"summarize, no video: {command(*single):.1f} s")
        print(f"summarize {video.name} --out: {command(*single, video, '--out', folder / 'one'):.1f} s")
        for name, *line in (
            ("prepare", "prepare", manifest),
            ("prepare --preset paper", "prepare", manifest, "--preset", "paper"),
            ("prepare, tolerance 2 s", "prepare", manifest, "--set", "tolerance=2"),
            ("summarize --batch", "summarize", "--batch", manifest, "--model", model),
        ):
            print(f"{name}: {len(lines) / command(*line, '--out', folder / name):.1f} videos a second")

    summarizer = Summarizer.from_pretrained(model)
    summarizer(texts[0], video)
    print(f"Summarizer, {video.name}: {seconds(lambda: summarizer(texts[0], video), 5):.2f} s")
    singly = median(seconds(lambda text=text: summarizer(text)) for text in texts[:50])
    print(f"Summarizer, one article: {1000 * singly:.0f} ms")
    many = list(islice(cycle(texts), 2000))
    print(f"Summarizer, {len(many)} articles: {len(many) / seconds(lambda: summarizer(many)):.0f} a second")


if __name__ == "__main__":
    main()
