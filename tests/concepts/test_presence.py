"""A segment gets only concepts that it shows."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers

from fastdims.backbones.image_text import ImageTextModel
from fastdims.concepts import ConceptModel, evaluate_concepts, train
from fastdims.concepts.presence import BACKGROUND, LOGIT_THRESHOLD
from fastdims.concepts.segments import middle_frames
from fastdims.settings.concepts import DEFAULT_CONCEPT_ENCODER, ConceptConfig
from tests.concepts.corpus import SENTENCES, shot
from tests.pretrained.tiny import as_frames

CONCEPTS = list(SENTENCES.values())
SEGMENTS = [as_frames([shot(colour, 0)] * 3) for colour in SENTENCES]


def texts(segments):
    return [[concept.text for concept in concepts] for concepts in segments]


def with_bias(siglip, bias, folder):
    """A copy of the model whose logits are all moved by `bias`."""
    model = transformers.SiglipModel.from_pretrained(siglip)
    model.logit_bias.data.fill_(bias)
    model.logit_scale.data.fill_(4.0)
    for part in (
        model,
        transformers.AutoTokenizer.from_pretrained(siglip),
        transformers.AutoImageProcessor.from_pretrained(siglip),
    ):
        part.save_pretrained(folder)
    return str(folder)


def test_a_sigmoid_model_keeps_the_pairs_with_a_high_logit_of_its_own(siglip, tmp_path, monkeypatch):
    monkeypatch.setattr("fastdims.backbones.image_text.fastest_dtype", lambda _: torch.float32)

    def their_logits(name):
        pictures = transformers.AutoImageProcessor.from_pretrained(name)(
            [frames[0] for frames in SEGMENTS], return_tensors="pt"
        )
        words = transformers.AutoTokenizer.from_pretrained(name)(
            CONCEPTS, padding="max_length", max_length=16, return_tensors="pt"
        )
        return transformers.SiglipModel.from_pretrained(name)(
            words.input_ids, pictures.pixel_values
        ).logits_per_image

    middle = their_logits(with_bias(siglip, 0.0, tmp_path / "unbiased")).flatten().quantile(0.5).item()
    name = with_bias(siglip, LOGIT_THRESHOLD.base - middle, tmp_path / "half")
    expected = [
        {text for text, logit in zip(CONCEPTS, row, strict=True) if logit > LOGIT_THRESHOLD.base}
        for row in their_logits(name)
    ]
    assert sum(map(len, expected)) == 8
    assert list(map(set, texts(ConceptModel.untrained(CONCEPTS, name).predict(SEGMENTS, top=4)))) == expected


def test_a_softmax_model_needs_a_cosine_far_above_the_background(resnet_clip, monkeypatch):
    """All texts have a high cosine with the picture, as in CLIP. One stands out."""
    model = ConceptModel.untrained(["the boat", "the bridge"], resnet_clip)
    generator = torch.Generator().manual_seed(0)
    cosines = torch.cat(
        [torch.tensor([0.31, 0.24]), 0.2 + 0.02 * torch.randn(len(BACKGROUND), generator=generator)]
    )
    vectors = dict(
        zip([*model.concepts, *BACKGROUND], torch.stack([cosines, (1 - cosines**2).sqrt()], 1), strict=True)
    )
    monkeypatch.setattr(
        ImageTextModel, "embed_texts", lambda _, texts: torch.stack([vectors[text] for text in texts])
    )
    model._pretrained_embeddings = None
    picture = F.normalize(torch.tensor([[1.0, 0.0]]))
    assert model.shows(picture, torch.tensor([[0, 1]])).tolist() == [[True, False]]


def test_a_trained_model_drops_what_its_encoder_does_not_see_and_still_ranks(
    model, videos, siglip, tmp_path, caplog
):
    blind = train(
        videos["training"], replace(model.config, encoder=with_bias(siglip, -200.0, tmp_path / "blind"))
    )
    assert "sees only 0% of the steps' sentences" in caplog.text
    blind.save(tmp_path / "model")
    for each in (blind, ConceptModel.from_pretrained(tmp_path / "model")):
        assert each.predict(SEGMENTS, top=2) == [[]] * 4
        assert evaluate_concepts(each, videos["validation"])["top1"] == 1
        each.leniency = 300
        assert texts(each.predict(SEGMENTS)) == [[text] for text in CONCEPTS]


def test_a_longer_list_needs_more_evidence(siglip, tmp_path):
    name = with_bias(siglip, 100.0, tmp_path / "sees all")
    [[best]] = ConceptModel.untrained(["the boat"], name).predict(SEGMENTS[:1])
    barely = with_bias(siglip, LOGIT_THRESHOLD.base + 0.7 - math.exp(4) * best.score, tmp_path / "barely")
    for length, expected in ((10, ["the boat"]), (1000, [])):
        assert texts(ConceptModel.untrained(["the boat"] * length, barely).predict(SEGMENTS[:1])) == [
            expected
        ]


def test_with_every_concept_excluded_a_segment_has_none(model):
    assert model.nearest(model.embed_segments(SEGMENTS, 4), top=2, excluded=CONCEPTS) == [[]] * 4


@pytest.mark.parametrize("encoder", [DEFAULT_CONCEPT_ENCODER, ConceptConfig.paper().encoder])
def test_real_models_see_a_flower_and_no_train(real_data, encoder):
    unrelated = ["a train derails", "a crowd cheers", "a rocket lifts off"]
    model = ConceptModel.untrained(unrelated, encoder)
    [flower] = middle_frames(real_data / "videos/flower.webm", [(0, 5)], model.encoder.image_side)
    assert model.predict([flower, torch.zeros_like(flower)], top=3) == [[], []]
    model.set_concepts([*unrelated, "a flower opens"])
    assert texts(model.predict([flower], top=3)) == [["a flower opens"]]
