"""What the test of a concept's presence keeps and drops, with lists that match and lists that do not.

The threshold is chosen on the training rows, and reported on the others. Embeddings are cached.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from fastdims.backbones.image_text import ImageTextModel
from fastdims.cli.report import table
from fastdims.concepts.presence import SHORT_LIST, PresenceTest, Threshold
from fastdims.concepts.segments import middle_frames
from fastdims.covers.quality import scaled_size
from fastdims.io.images import open_image, read_image
from fastdims.settings.concepts import DEFAULT_CONCEPT_ENCODER
from fastdims.video import probe

ROWS = 150
ALLOWED_WITH_SHORT_LISTS, ALLOWED_WITH_WHOLE_LISTS = 0.01, 0.03
"""The shares of training pictures that may take a concept from an unrelated list."""
LABELS = json.loads(Path(__file__).with_name("short_concepts.json").read_bytes())


class Captioned(NamedTuple):
    """Embeddings [N, D] of pictures, and of a true text for each."""

    pictures: Tensor
    texts: Tensor


class Corpus:
    def __init__(self, data: Path, cache: Path, encoder: ImageTextModel) -> None:
        self.data, self.encoder = data, encoder
        self.file = cache / f"presence-{Path(encoder.name).name}.pt"
        self.vectors = torch.load(self.file, map_location=encoder.device) if self.file.exists() else {}

    def cooking(self, subset: str) -> Captioned:
        """One step from each of `ROWS` videos."""
        videos = [row for row in self._rows("youcook2/videos.jsonl") if row["subset"] == subset]
        shown = [steps for video in videos if (steps := [step for step in video["steps"] if step["frame"]])]
        steps = [steps[index % len(steps)] for index, steps in enumerate(shown[:: len(shown) // ROWS][:ROWS])]
        return self._captioned([(f"youcook2/{step['frame']}", step["sentence"]) for step in steps])

    def training_steps(self) -> Tensor:
        """The concepts of a model trained on these frames."""
        videos = [row for row in self._rows("youcook2/videos.jsonl") if row["subset"] == "training"]
        return self.texts(
            sorted({step["sentence"] for video in videos for step in video["steps"] if step["frame"]})
        )

    def news(self, subset: str, short: bool = False) -> Captioned:
        """With their headlines, or with the short concepts of those that have one."""
        rows = self._rows(f"news_pictures/{'train' if subset == 'training' else 'valid'}.jsonl")[:ROWS]
        pairs = [
            (
                f"news_pictures/{row['frames'][row['cover_index']]}",
                LABELS["pictures"].get(row["id"]) if short else row["title"],
            )
            for row in rows
        ]
        return self._captioned([(picture, text) for picture, text in pairs if text])

    def tvsum(self) -> Captioned:
        rows = self._rows("tvsum/videos.jsonl")
        return self._captioned(
            [(f"tvsum/{frame}", row["content"]) for row in rows for frame in row["frames"][2::3][:5]]
        )

    def videos(self) -> Captioned:
        """The thirds of each video, each with both of the video's short concepts."""
        pairs = [
            (name, third, text)
            for name, texts in LABELS["videos"].items()
            for third in range(3)
            for text in texts
        ]
        pictures = self._cached([f"{name} {third}" for name, third, _ in pairs], self._embed_thirds)
        return Captioned(pictures, self.texts([text for *_, text in pairs]))

    def texts(self, texts: list[str]) -> Tensor:
        return self._cached(texts, self.encoder.embed_texts)

    def _captioned(self, pairs: list[tuple[str, str]]) -> Captioned:
        files, texts = map(list, zip(*pairs, strict=True))
        return Captioned(self._cached(files, self._embed_files), self.texts(texts))

    def _embed_files(self, names: list[str]) -> Tensor:
        pictures = []
        for name in names:
            width, height = open_image(self.data / name).size
            pictures.append(read_image(self.data / name, scaled_size(height, width, self.encoder.image_side)))
        return self.encoder.embed_images(pictures)

    def _embed_thirds(self, keys: list[str]) -> list[Tensor]:
        embeddings = []
        for name, third in map(str.split, keys):
            length = probe(video := self.data / "videos" / name).duration / 3
            [frames] = middle_frames(
                video, [(int(third) * length, (int(third) + 1) * length)], self.encoder.image_side
            )
            embeddings.append(self.encoder.embed_images(frames).mean(0))
        return embeddings

    def _cached(self, keys, embed) -> Tensor:
        if missing := [key for key in dict.fromkeys(keys) if key not in self.vectors]:
            self.vectors.update(zip(missing, embed(missing), strict=True))
            self.file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(self.vectors, self.file)
        return torch.stack([self.vectors[key] for key in keys])

    def _rows(self, name: str) -> list[dict]:
        return [json.loads(line) for line in (self.data / name).read_bytes().splitlines()]


def cases(corpus: Corpus, subset: str) -> dict[str, tuple[Captioned, Tensor]]:
    """Pictures with their true texts, and texts that are unrelated to all of them."""
    cooking, news, absent = corpus.cooking(subset), corpus.news(subset), corpus.texts(LABELS["absent"])
    found = {
        "Cooking frames: steps; headlines": (cooking, news.texts),
        "Cooking frames: steps; absent events": (cooking, absent),
        "News pictures: headlines; cooking steps": (news, cooking.texts),
        "News pictures: headlines; absent events": (news, absent),
    }
    if subset != "training":
        found["News pictures: short concepts; absent events"] = (corpus.news(subset, short=True), absent)
        found["TVSum frames: the video's title; absent events"] = (corpus.tvsum(), absent)
        found["Seven videos: short concepts; absent events"] = (corpus.videos(), absent)
        found["Seven videos: short concepts; cooking steps"] = (corpus.videos(), cooking.texts)
    return found


def share_with_a_concept(
    test: PresenceTest, pictures: Tensor, texts: Tensor, length: int, threshold: Threshold
) -> float:
    """Over the pictures, and the lists of `length` that the texts make."""
    evidence = test.evidence(pictures, pictures @ texts.T)
    return (evidence.unflatten(1, (-1, length)).amax(2) > threshold.for_list(length)).float().mean().item()


def loosest_threshold(test: PresenceTest, training: dict[str, tuple[Captioned, Tensor]]) -> Threshold:
    def false_share(threshold: Threshold, length: int | None = None) -> float:
        return fmean(
            share_with_a_concept(test, true.pictures, unrelated, length or len(unrelated), threshold)
            for true, unrelated in training.values()
        )

    bases, growths = torch.arange(-20, 20, 0.5).tolist(), torch.arange(0, 5, 0.25).tolist()
    base = next(
        base for base in bases if false_share(Threshold(base, 0), SHORT_LIST) <= ALLOWED_WITH_SHORT_LISTS
    )
    thresholds = (Threshold(base, growth) for growth in growths)
    return next(threshold for threshold in thresholds if false_share(threshold) <= ALLOWED_WITH_WHOLE_LISTS)


def report(corpus: Corpus) -> None:
    test, rows = PresenceTest(corpus.encoder), []
    chosen = loosest_threshold(test, cases(corpus, "training"))
    print(f"{corpus.encoder.name}: the training rows give {chosen}, and {test.threshold} is in use\n")
    for name, (true, unrelated) in cases(corpus, "validation").items():
        evidence = test.evidence(true.pictures, torch.linalg.vecdot(true.pictures, true.texts)[:, None])
        row = [name, len(evidence), len(unrelated)]
        for length in (SHORT_LIST, len(unrelated)):
            kept = (evidence > test.threshold.for_list(length)).float().mean()
            false = share_with_a_concept(test, true.pictures, unrelated, length, test.threshold)
            row += [f"{kept:.0%}", f"{false:.1%}"]
        rows.append(row)
    header = [
        "Pictures: true; unrelated",
        "Pairs",
        "N",
        f"True kept, {SHORT_LIST}",
        "false",
        "True kept, N",
        "false",
    ]
    print(table(header, rows), end="\n\n")

    steps = corpus.training_steps()
    sets = {
        "Cooking frames": corpus.cooking("validation"),
        "News pictures": corpus.news("validation"),
        "TVSum frames": corpus.tvsum(),
        "Seven videos": corpus.videos(),
    }
    shares = [
        share_with_a_concept(test, each.pictures, steps, len(steps), test.threshold) for each in sets.values()
    ]
    print(
        table(["List", *sets], [[f"{len(steps):,} cooking steps", *(f"{share:.0%}" for share in shares)]]),
        end="\n\n",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_CONCEPT_ENCODER])
    parser.add_argument(
        "--data", type=Path, required=True, help="holds youcook2, news_pictures, tvsum and videos"
    )
    parser.add_argument("--cache", type=Path, required=True)
    options = parser.parse_args()
    for model in options.models:
        report(Corpus(options.data, options.cache, ImageTextModel(model)))
