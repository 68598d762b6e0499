import json

import pytest

from fastdims.concepts import ConceptConfig, read_dataset, train
from tests.concepts.corpus import SENTENCES, SRT, film
from tests.pretrained.conftest import bart, resnet_clip, siglip  # noqa: F401
from tests.pretrained.tiny import prose


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """YouCook2's layout: annotations, and videos in nested folders, here with transcripts beside them."""
    folder, database = tmp_path_factory.mktemp("corpus"), {}
    (folder / "videos/101").mkdir(parents=True)
    for number in range(8):
        colours = [list(SENTENCES)[(number + step) % 4] for step in range(3)]
        film(folder / f"videos/101/v{number}.mp4", colours, seed=number)
        (folder / f"videos/101/v{number}.txt").write_text(prose(6 + number, seed=number))
        steps = [
            {"segment": [2 * at, 2 * at + 2], "id": at, "sentence": SENTENCES[c]}
            for at, c in enumerate(colours)
        ]
        database[f"v{number}"] = {"subset": "training" if number < 6 else "validation", "annotations": steps}
    (folder / "annotations.json").write_text(json.dumps({"database": database}))
    return folder


@pytest.fixture(scope="session")
def videos(corpus):
    return {
        name: read_dataset(corpus / "annotations.json", name, corpus / "videos")
        for name in ("training", "validation")
    }


@pytest.fixture(scope="session")
def model(videos, siglip):  # noqa: F811
    config = ConceptConfig(siglip, width=32, clusters=4, epochs=40, learning_rate=5e-3, logit_scale=10)
    return train(videos["training"], config)


@pytest.fixture(scope="session")
def subtitled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subtitled")
    (folder / "talk.srt").write_text(SRT)
    return film(folder / "talk.mkv", ["blue", "red", "green"], seed=99, subtitles=folder / "talk.srt")
