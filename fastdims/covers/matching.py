"""Covers with no training: the frames that an image-text model finds closest to the article."""

from pathlib import Path

from fastdims.backbones.image_text import ImageTextModel
from fastdims.covers.cover import Cover
from fastdims.covers.quality import SIDE, choose_covers, inspect_triples, scaled_size, with_neighbours

CANDIDATES = 48
SHORTLIST = 24


def match_covers(model: ImageTextModel, article: str, video: Path | str, count: int = 1) -> list[Cover]:
    """Best first; a score is a cosine. Only a shortlist of sound, distinct frames goes through the model."""
    from fastdims.video import Evenly, probe, read_frames

    model.reader.check(article, "the article")
    info = probe(video)
    size = scaled_size(info.height, info.width, max(SIDE, model.image_side))
    triples = read_frames(video, with_neighbours(Evenly(max(CANDIDATES, 4 * count))), size=size)
    looks = inspect_triples(triples.data)
    shortlist = choose_covers(looks.sharpness, looks, max(SHORTLIST, 2 * count))
    places = [3 * candidate + 1 for candidate in shortlist]
    scores = model.embed_images(triples.data[places]) @ model.embed_texts([article])[0]
    return [
        Cover(Path(video), triples.indices[places[at]], triples.seconds[places[at]], scores[at].item())
        for at in choose_covers(scores, looks.rows(shortlist), count)
    ]
