"""How well and how fast covers are chosen with no training. Each command prints the rows of one table."""

import argparse
import json
import resource
import statistics
import time
from itertools import combinations
from pathlib import Path

import numpy as np

from fastdims import Summarizer
from fastdims.covers.candidates import spread_frames
from fastdims.covers.cropping import Aspect, crop_boxes
from fastdims.memory import tune_memory
from fastdims.video import Evenly, Timeline


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def ratings(options):
    """Against people's ratings of frames, in rows of `content`, `frames` and `ratings`."""
    rows, matching = read_rows(options.data), Summarizer.untrained(writer="none")
    clearest = Summarizer.untrained(writer="none", chooser="clearest")
    print(f"| Any frame | 0.50 | {statistics.mean(statistics.mean(row['ratings']) for row in rows):.2f} |")
    for name, summarizer, has_text in (
        ("clearest", clearest, False),
        ("image-text, with no text", matching, False),
        ("image-text, with the title", matching, True),
    ):
        agreements, chosen = [], []
        for row in rows:
            files = [options.data.parent / file for file in row["frames"]]
            covers = summarizer(row["content"] if has_text else None, files, covers=len(files)).covers
            rated = [row["ratings"][cover.index] for cover in covers]
            chosen.append(rated[0])
            if covers[0].score is not None:  # later covers are ordered by distinctness too
                rated = [row["ratings"][cover.index] for cover in sorted(covers, key=lambda one: -one.score)]
                agreements.append(statistics.mean(a > b for a, b in combinations(rated, 2) if a != b))
        pairs = f"{statistics.mean(agreements):.2f}" if agreements else ""
        error = statistics.stdev(chosen) / len(chosen) ** 0.5
        print(f"| {name} | {pairs} | {statistics.mean(chosen):.2f} ± {error:.2f} |")
    print(f"| The best frame | 1.00 | {statistics.mean(max(row['ratings']) for row in rows):.2f} |")


def thumbnails(options):
    """How often the frames looked at include an editor's, in rows of `duration`, `nframes` and `matches`."""
    rows = read_rows(options.data)
    samplers = {
        "10 even frames": Evenly(10),
        "48 even frames": Evenly(48),
        "The first look": lambda timeline: spread_frames(timeline, [range(len(timeline))], 1, np.inf, np.inf),
    }
    for name, sampler in samplers.items():
        hits, counts = [], []
        for row in rows:
            count, duration = row["nframes"], row["duration"]
            frames = np.array(
                sampler(Timeline(np.arange(count) * duration / count, np.ones(count, int), duration))
            )
            hits.append(any(((frames >= first) & (frames <= last)).any() for first, last in row["matches"]))
            counts.append(len(frames))
        print(f"| {name} | {statistics.median(counts):.0f} | {statistics.mean(hits):.0%} |")


def times(options):
    """From an article and each video to a cover's picture, and then to two crops."""
    tune_memory()
    summarizer, article = Summarizer.untrained(writer="none"), options.data.read_text("utf-8")
    summarizer(article, options.videos[0])
    for video in options.videos:
        start = time.perf_counter()
        image = summarizer(article, video).covers[0].image()
        chosen = time.perf_counter()
        crop_boxes(image, [Aspect(9, 16), Aspect(1, 1)])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"| {video.name} | {chosen - start:.2f} | {time.perf_counter() - chosen:.2f} | {peak:,} MB |")


if __name__ == "__main__":
    commands = {command.__name__: command for command in (ratings, thumbnails, times)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("data", type=Path, help="JSON Lines, or for `times` an article")
    parser.add_argument("videos", type=Path, nargs="*", help="for `times`; the first also warms up")
    options = parser.parse_args()
    commands[options.command](options)
