"""Wall times of the commands and of the Python API, on real articles and videos.

python -m bench.commands {dims,pretrained,headlines} ARTICLES.jsonl VIDEO... --minute CLIP
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from bench.video.clips import repeated
from fastdims import Summarizer
from fastdims.data.manifest import Row, read_manifest
from fastdims.io.files import json_line
from fastdims.memory import tune_memory

COPIES = 8
"""Of each video, under its own name so that each is decoded."""
MANY = 10_000
WORDS_AN_HOUR = 9000


def timed(name, job, inputs=(None,)):
    """Prints the median over the inputs."""
    times = []
    for value in inputs:
        began = time.perf_counter()
        job() if value is None else job(value)
        times.append(time.perf_counter() - began)
    print(f"| {name} | {median(times):.3g} s |", flush=True)


def command(name, *arguments, repeats=1):
    line = [sys.executable, "-m", "fastdims", *map(str, arguments)]
    timed(name, lambda: subprocess.run(line, check=True, capture_output=True), [None] * repeats)


class Inputs:
    def __init__(self, options, folder):
        self.folder, self.videos, self.clip = folder, options.videos, options.videos[0]
        self.rows = [row for row in read_manifest(options.articles) if isinstance(row, Row)]
        self.texts = [row.content for row in self.rows]
        self.long_texts = [" ".join(self.texts[at : at + 10]) for at in range(0, 200, 10)]
        self.minute = options.minute
        self.hour = repeated(options.minute, folder / "hour.mp4", 60)
        self.article = folder / "article.txt"
        self.article.write_text(self.texts[0], "utf-8")

    def manifest(self, name, count, videos=()):
        lines = []
        for number, row in enumerate(islice(cycle(self.rows), count)):
            fields = {"content": row.content, "title": row.title}
            if videos:
                (link := self.folder / f"{number}{videos[number].suffix}").symlink_to(
                    videos[number].resolve()
                )
                fields |= {"video": link.name, "cover_index": 0}
            lines.append(json_line(fields))
        (path := self.folder / f"{name}.jsonl").write_text("".join(lines), "utf-8")
        return path


def dims(inputs):
    """Trains its own model: an epoch on text, and then one on the videos."""
    folder, videos = inputs.folder, inputs.videos * COPIES
    many, few = inputs.manifest("many", MANY), inputs.manifest("few", 1000)
    filmed, model = inputs.manifest("filmed", len(videos), videos), folder / "model"
    command("--help", "--help", repeats=5)
    command("doctor", "doctor")
    command(f"prepare, {MANY:,} articles", "prepare", many, "--out", folder / "text")
    command("train, an epoch of those", "train", folder / "text", "--epochs=1", "--out", folder / "first")
    command("evaluate, 1,000 articles", "evaluate", folder / "first", few)
    for name, *options in (("paper", "--preset=paper"), ("tolerant", "--set=tolerance=2"), ("frames",)):
        line = "prepare", filmed, *options, "--out", folder / name
        command(" ".join([f"prepare, {len(videos)} videos", *options]), *line)
    line = "train", folder / "frames", "--init", folder / "first", "--epochs=1", "--set=learning_rate=1e-4"
    command("train --init, an epoch of those", *line, "--out", model)

    single = "summarize", "--model", model, "--article", inputs.article
    command("summarize, an article", *single, repeats=3)
    command("summarize, with the clip", *single, inputs.clip, "--out", folder / "one", repeats=3)
    command("summarize, with the hour", *single, inputs.hour, "--out", folder / "one")
    for name, data in ((f"{MANY:,} articles", many), (f"{len(videos)} videos", filmed)):
        command(
            f"summarize --batch, {name}",
            "summarize",
            "--model",
            model,
            "--batch",
            data,
            "--out",
            folder / name,
        )

    summarizer = Summarizer.from_pretrained(model)
    loaded(summarizer, inputs, 50)
    timed(f"{MANY:,} articles", lambda: summarizer(list(islice(cycle(inputs.texts), MANY))))
    longer = Summarizer.from_pretrained(
        model, source_length=10 * summarizer.writer.model.settings.text.source_length
    )
    timed("ten articles as one", longer, inputs.long_texts)


def pretrained(inputs):
    """The articles' titles serve as concepts."""
    from fastdims import concepts

    titles = list(dict.fromkeys(row.title for row in inputs.rows))[:100]
    (listed := inputs.folder / "concepts.txt").write_text("\n".join(titles), "utf-8")
    out = "--out", inputs.folder / "one"
    command(
        "summarize, with the clip", "summarize", "--article", inputs.article, inputs.clip, *out, repeats=3
    )
    line = "concepts", "summarize", "--concepts", listed, "--transcript", inputs.article
    command("concepts summarize, with the clip", *line, inputs.clip, *out)

    summarizer = Summarizer.untrained()
    loaded(summarizer, inputs, 5)
    timed("24 articles", lambda: summarizer(inputs.texts[:24]))
    timed("ten articles as one", summarizer, inputs.long_texts[:3])
    seeing = concepts.ConceptSummarizer(concepts.ConceptModel.untrained(titles), summarizer.writer.pretrained)
    timed("concepts, with the clip", lambda: seeing(inputs.clip, inputs.texts[0]))
    said = " ".join(" ".join(inputs.texts).split()[:WORDS_AN_HOUR])
    timed("concepts, with the hour", lambda: seeing(inputs.hour, said))


def headlines(inputs):
    """A headline and a cover with no training. The clip needs speech and no subtitles."""
    line = "summarize", inputs.clip, "--headline", "--aspect=9:16", "--out", inputs.folder / "one"
    command("summarize --headline, an article and the clip", *line, "--article", inputs.article)
    command("summarize --headline, the clip alone", *line)
    summarizer = Summarizer.untrained(headline=True)
    loaded(summarizer, inputs, 10)
    timed(
        "with the minute", lambda text: summarizer(text, inputs.minute).covers[0].image(), inputs.texts[1:8]
    )


def loaded(summarizer, inputs, repeats):
    def with_cover(video):
        return summarizer(inputs.texts[0], video).covers[0].image()

    with_cover(inputs.videos[-1])
    timed("an article", summarizer, inputs.texts[:repeats])
    timed("with the clip", with_cover, [inputs.clip])
    timed("with the hour", with_cover, [inputs.hour])


if __name__ == "__main__":
    routes = {route.__name__: route for route in (dims, pretrained, headlines)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("route", choices=routes)
    parser.add_argument("articles", type=Path, help="a manifest with titles, of at least 200 rows")
    parser.add_argument("videos", type=Path, nargs="+", help="the first is 'the clip'")
    parser.add_argument(
        "--minute", type=Path, required=True, help="an MP4 that is repeated to make 'the hour'"
    )
    options = parser.parse_args()
    tune_memory()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FASTDIMS_CACHE"] = str(Path(scratch, "cache"))
        routes[options.route](Inputs(options, Path(scratch)))
