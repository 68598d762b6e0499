"""What summarising gives, by any route, and how it is saved."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastdims.covers.cover import Cover, cover_images
from fastdims.io.files import atomic, write_bytes, write_json

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass
class Attention:
    """Figure 4 of the paper: how much each segment of the video attends to each word of the article."""

    words: list[str]
    """Each with any space before it."""
    weights: list[list[float]]
    """[segments][words]; a segment's weights sum to 1."""
    segments: list[list["Image"]]
    """Small pictures of each segment's frames."""
    labels: list[str]


@dataclass
class Result:
    summary: str
    covers: list[Cover] = field(default_factory=list)
    """Best first."""
    notes: list[str] = field(default_factory=list)
    """What the reader should know, such as that the article was longer than the model reads."""
    alternatives: list[str] = field(default_factory=list)
    """The next best summaries, when `n_best` is above 1."""
    article: str = field(default="", repr=False)
    copied: list[tuple[str, float]] | None = field(default=None, repr=False)
    """The pieces of the summary, each with the share of its probability that came from copying."""
    attention: Attention | None = field(default=None, repr=False)

    def to_dict(self, relative_to: Path | None = None) -> dict[str, Any]:
        def shown(path: Path | None) -> str | None:
            if path and relative_to:
                return path.relative_to(relative_to).as_posix()
            return str(path) if path else None

        covers = [
            {"path": shown(c.path), "index": c.index, "seconds": c.seconds, "score": c.score}
            for c in self.covers
        ]
        extras = {"notes": self.notes, "alternatives": self.alternatives}
        return {"summary": self.summary, "covers": covers} | {k: v for k, v in extras.items() if v}

    def save_covers(self, folder: Path | str, name: str | None = "cover") -> list["Image"]:
        """Writes NAME-1.jpg, NAME-2.jpg, ... at full resolution, or with no name VIDEO-frame-INDEX.jpg."""
        images = cover_images(self.covers)
        for rank, (cover, image) in enumerate(zip(self.covers, images, strict=False), 1):
            assert cover.source
            stem = f"{name}-{rank}" if name else f"{cover.source.stem}-frame-{cover.index}"
            cover.path = Path(folder, f"{stem}.jpg")
            with atomic(cover.path) as partial:
                image.save(partial, quality=95)
        return images

    def save(self, folder: Path | str) -> Path:
        """Writes the covers, summary.json and the page summary.html, whose path it returns."""
        from fastdims.summarizer.page import render

        page = Path(folder, "summary.html")
        write_bytes(page, render(self, self.save_covers(folder)).encode())
        write_json(page.with_suffix(".json"), self.to_dict(relative_to=Path(folder)))
        return page
