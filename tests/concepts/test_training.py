import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastdims.backbones.image_text import Encoded, ImageTextModel
from fastdims.concepts import ConceptConfig, ConceptModel, evaluate_concepts, train
from fastdims.concepts.batches import cluster, draw_batches
from fastdims.concepts.evaluation import top_accuracy
from fastdims.concepts.features import Pairs, three_views
from fastdims.concepts.pooling import Pooling
from fastdims.concepts.segments import middle_frames
from fastdims.concepts.training import contrastive_loss, fit_matcher
from fastdims.errors import InputError
from tests.concepts.corpus import SENTENCES, shot
from tests.pretrained.tiny import as_frames, scene, write_video


def test_a_segment_is_its_three_middle_frames(tmp_path):
    video = write_video(tmp_path / "ramp.mp4", [0 * scene(0) + 8 * index for index in range(30)])
    levels = [frames.float().mean((1, 2, 3)) / 8 for frames in middle_frames(video, [(0, 1), (1, 3)], 32)]
    assert torch.stack(levels).round().tolist() == [[4, 5, 6], [19, 20, 21]]
    with pytest.raises(InputError, match="lasts 3 s, so no segment can start at 5 s"):
        next(middle_frames(video, [(5, 6)], 32))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=60), st.integers(2, 16))
def test_an_epoch_takes_each_row_once_and_spreads_each_cluster_evenly(labels, batch_size):
    clusters = torch.tensor(labels)
    batches = draw_batches(clusters, batch_size)
    assert sorted(torch.cat(batches).tolist()) == list(range(len(labels)))
    assert max(map(len, batches)) <= batch_size
    counts = torch.stack([clusters[rows].bincount(minlength=5) for rows in batches])
    assert (counts.amax(0) - counts.amin(0)).max() <= 1


def test_clusters_follow_the_order_of_frames_or_the_text():
    there, back = torch.eye(3), torch.eye(3).flip(0)  # alike on average
    pairs = Pairs(
        Encoded(torch.stack([there, there, back, back]), None, None),
        Encoded(torch.eye(2), None, None),
        torch.tensor([0, 1, 0, 1]),
    )
    found = {
        kind: cluster(pairs, ConceptConfig(batches=kind, clusters=2)) for kind in ("frames", "text", "random")
    }
    assert {kind: (labels == labels[0]).int().tolist() for kind, labels in found.items()} == {
        "frames": [1, 1, 0, 0],
        "text": [1, 0, 1, 0],
        "random": [1, 1, 1, 1],
    }


def test_the_loss_is_clips_and_a_repeated_sentence_is_no_negative():
    from open_clip import ClipLoss

    frames, sentences = F.normalize(torch.randn(2, 5, 8), dim=-1)
    torch.testing.assert_close(
        contrastive_loss(frames, sentences, torch.arange(5), 9.0), ClipLoss()(frames, sentences, 9.0)
    )
    assert contrastive_loss(frames, sentences, torch.zeros(5), 9.0) == 0


@pytest.mark.parametrize("kind", ["learned", "resampler"])
def test_a_pooling_ignores_padding_and_a_residual_one_starts_as_the_pretrained(kind):
    batch = Encoded(torch.randn(2, 8), torch.randn(2, 6, 16), torch.tensor([6, 2]))
    alone = Encoded(batch.pooled[1:], batch.tokens[1:, :2], batch.lengths[1:])
    pooling = Pooling(ConceptConfig(pooling=kind, width=32, layers=2, residual=False), 16, 8).eval()
    torch.testing.assert_close(pooling(batch)[1:], pooling(alone))
    torch.testing.assert_close(Pooling(ConceptConfig(pooling=kind), 16, 8)(batch), F.normalize(batch.pooled))


@pytest.mark.parametrize("count", [1, 3])
def test_the_three_views(count):
    frames = (10 * torch.arange(count)[:, None] + torch.arange(8)).view(count, 1, 2, 4)
    mirrored, middle, square = (
        view[0] - 10 * at for view, at in zip(three_views(frames), (0, count // 2, count - 1), strict=True)
    )
    assert mirrored.tolist() == [[3, 2, 1, 0], [7, 6, 5, 4]]
    assert middle.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert square.tolist() == [[1, 2], [5, 6]]


def test_a_sentence_is_discounted_by_its_cosines_with_the_training_segments():
    frames, texts, cpu = torch.randn(30, 1, 8) + 1, torch.randn(5, 8) + 1, torch.device("cpu")
    segments, sentences = (Encoded(pooled, pooled, pooled) for pooled in (frames, texts))
    config = ConceptConfig(pooling="pretrained", discount=0.5)
    matcher, embedded = fit_matcher(Pairs(segments, sentences, target=None), config, cpu)
    cosines = F.cosine_similarity(frames, texts, 2)
    torch.testing.assert_close(
        matcher.scores(embedded, matcher.embed_sentences(sentences, cpu)),
        cosines - 0.5 * (cosines.mean(0) + 3 * cosines.std(0, correction=0)),
    )


def test_top_accuracy():
    scores = torch.tensor([[4.0, 3, 2, 1]] * 4)
    assert top_accuracy(scores, torch.arange(4)) == (0.25, 0.75)


def test_training_learns_what_the_untrained_model_does_not_know(model, videos, siglip):
    assert evaluate_concepts(model, videos["validation"]) == {
        "segments": 6,
        "candidates": 4,
        "top1": 1,
        "top3": 1,
    }
    assert evaluate_concepts(ConceptModel.untrained(["salt"], siglip), videos["validation"])["top1"] < 1


def test_scoring_training_videos_warns(model, videos, caplog):
    evaluate_concepts(model, videos["training"][:2])
    assert "trained on 2 of these videos" in caplog.text


@pytest.mark.parametrize("tune_epochs", [0, 1])
def test_frames_are_encoded_once_and_again_only_for_tuning(
    videos, resnet_clip, monkeypatch, tmp_path, tune_epochs
):
    counts, encode = [], ImageTextModel.encode_images
    monkeypatch.setattr(
        ImageTextModel, "encode_images", lambda self, x: counts.append(len(x)) or encode(self, x)
    )
    config = ConceptConfig.paper(
        encoder=resnet_clip, width=32, tune_epochs=tune_epochs, tune_learning_rate=1e-2
    )
    model = train(videos["training"][:2], config)
    assert sum(counts) == 18 * (1 + 2 * tune_epochs)

    untuned = ImageTextModel(resnet_clip).state_dict()
    changed = {name for name, value in model.encoder.state_dict().items() if not value.equal(untuned[name])}
    assert (
        {"towers.model.visual.conv1.weight", "towers.model.positional_embedding"} <= changed
        if tune_epochs
        else not changed
    )
    assert not any("running" in name for name in changed)

    model.save(tmp_path)
    segments = [as_frames([shot(colour, 0)] * 3) for colour in SENTENCES]
    loaded = ConceptModel.from_pretrained(tmp_path)
    loaded.leniency = model.leniency = 100  # a random CLIP sees nothing
    assert loaded.predict(segments, 3) == model.predict(segments, 3) != [[]] * 4


def test_training_segments_are_pooled_once_after_the_last_update(videos, siglip, monkeypatch):
    pooled, in_batches = [], Pooling.in_batches
    monkeypatch.setattr(
        Pooling, "in_batches", lambda self, *rest: pooled.append(self) or in_batches(self, *rest)
    )
    model = train(videos["training"][:2], ConceptConfig(siglip, width=32, epochs=1))
    model.embed_videos(videos["training"][:2])
    assert pooled == [model.matcher.segments, model.matcher.sentences]


def test_a_seed_repeats_a_run_and_leaves_the_callers_randomness(model, videos):
    state = torch.get_rng_state()
    first, again, other = (
        train(videos["training"][:2], replace(model.config, epochs=2, seed=s)) for s in (1, 1, 2)
    )
    assert first.embeddings.equal(again.embeddings)
    assert not first.embeddings.equal(other.embeddings)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_model_predicts_as_it_did(model, videos, tmp_path, version):
    unknown = {"views": False, "discount": 0.0} if version == 1 else {}
    saved = train(videos["training"][:2], replace(model.config, epochs=2, **unknown))
    saved.save(tmp_path)
    header = json.loads((tmp_path / "config.json").read_text())
    config = {name: value for name, value in header["config"].items() if name not in unknown}
    (tmp_path / "config.json").write_text(json.dumps(header | {"format_version": version, "config": config}))
    segments = [as_frames([shot(colour, 0)] * 3) for colour in SENTENCES]
    assert ConceptModel.from_pretrained(tmp_path).predict(segments, 3) == saved.predict(segments, 3)


def test_a_folder_that_cannot_be_read_says_why(model, tmp_path):
    model.save(tmp_path)
    header = json.loads((tmp_path / "config.json").read_text())
    for change, message in [
        ({"format_version": 3}, "newer"),
        ({"kind": "dims"}, "not a model made by"),
        ({"sizes": [1, 1, 1]}, "damaged"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(header | change))
        with pytest.raises(InputError, match=message):
            ConceptModel.from_pretrained(tmp_path)
