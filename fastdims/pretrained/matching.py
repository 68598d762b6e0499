"""Covers with no training: the frames that an image-text model finds closest to the article."""

from pathlib import Path

from fastdims.pretrained.covers import choose_covers, inspect_video, scaled_size
from fastdims.pretrained.image_text import ImageTextModel
from fastdims.result import Cover

CANDIDATES = 48
SHORTLIST = 24


def match_covers(model: ImageTextModel, article: str, video: Path | str, count: int = 1) -> list[Cover]:
    """Best first; a score is a cosine. Only a shortlist of sound, distinct frames goes through the model."""
    from fastdims.video import Evenly, probe, read_frames

    model.reader.check(article, "the article")
    info = probe(video)
    size = scaled_size(info.height, info.width, model.image_side)
    frames = read_frames(video, Evenly(max(CANDIDATES, 4 * count)), size=size)
    looks = inspect_video(video, frames.indices)
    shortlist = choose_covers(looks.sharpness, looks, max(SHORTLIST, 2 * count))
    scores = model.embed_images(frames.data[shortlist]) @ model.embed_texts([article])[0]
    places = [
        (shortlist[at], scores[at].item()) for at in choose_covers(scores, looks.rows(shortlist), count)
    ]
    return [Cover(Path(video), frames.indices[at], frames.seconds[at], score) for at, score in places]
