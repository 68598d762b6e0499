"""What earlier releases stored must go on working. Never write these fixtures again: add new ones."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastdims import Summarizer
from fastdims.data.dataset import Dataset
from fastdims.data.shards import Prepared
from fastdims.data.vocabulary import Vocabulary
from fastdims.settings import Settings, TextSettings

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_model_of_format_1_gives_what_it_gave_when_it_was_saved(tmp_path):
    images = [tmp_path / f"{number}.png" for number in range(7)]
    for number, image in enumerate(images):
        blocks = (np.arange(6 * 8 * 3).reshape(6, 8, 3) * (2 * number + 29) % 256).astype(np.uint8)
        Image.fromarray(blocks.repeat(12, 0).repeat(16, 1)).save(image)
    summarizer = Summarizer.from_pretrained(FIXTURES / "model-format-1", "cpu")
    result = summarizer("Critics were kind. Rolumi has finished a picture of one kite.", images, covers=2)
    assert result.summary == "Kite paints the a in desert"
    assert {cover.index: cover.score for cover in result.covers} == pytest.approx(
        {2: 6.1939, 4: 3.8325}, abs=1e-3
    )


def test_prepared_data_of_format_1_opens():
    prepared = Prepared.open(FIXTURES / "prepared-format-1")
    vocabulary = Vocabulary.build(prepared.texts(), TextSettings(min_count=1))
    batch = Dataset(prepared, vocabulary, Settings(), torch.device("cpu")).batch(np.arange(2))
    assert [row.id for row in prepared.rows()] == ["one", "two"]
    titles = [vocabulary.decode(ids, []) for ids in batch.target.tolist()]
    assert titles == [["Rolumi", "paints", "the", "kite"], ["画家", " ", "新作"]]
