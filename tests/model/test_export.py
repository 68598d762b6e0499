"""An exported model gives the scores of the model itself, at sizes that it was not traced with."""

import io
from functools import cache

import pytest
import torch

from fastdims import DIMS, DIMSConfig
from fastdims.model.batch import Batch
from fastdims.model.config import BOS, EOS
from fastdims.model.export import export_decoder_step, export_encoder, to_onnx

WORDS, FEATURES, BEAMS = 30, 6, 2
SIZES = {"vocab_size": WORDS, "embedding_size": 8, "hidden_size": 8, "attention_layers": 1}
CONFIGS = {
    "video": DIMSConfig(**SIZES, frame_feature_size=FEATURES, pretrained_similarity=True),
    "paper, text": DIMSConfig.paper(**SIZES, frame_feature_size=0),
}
# Rows, words and frames.
SHAPES = [(3, 12, 23), (4, 5, 10), (1, 3, 2), (2, 1, 1), (300, 2, 40)]


@cache
def exported(name):
    model = DIMS(CONFIGS[name])
    if model.decoder.coverage is not None:
        model.decoder.coverage.data.normal_()
    programs = export_encoder(model), export_decoder_step(model)
    assert model.training
    return model.eval(), programs


def in_torch(program):
    assert "fastdims" not in " ".join(str(node.target) for node in program.graph.nodes)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    module = torch.export.load(file).module()
    return lambda inputs: module(**inputs)


def in_onnxruntime(program):
    pytest.importorskip("onnxscript")
    session = pytest.importorskip("onnxruntime").InferenceSession(
        to_onnx(program).model_proto.SerializeToString()
    )
    assert {axis for wanted in session.get_inputs() for axis in wanted.shape} >= {"batch", "length"}
    names = [output.name for output in session.get_outputs()]

    def run(inputs):
        outputs = session.run(names, {name: value.numpy() for name, value in inputs.items()})
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    return run


def batch_of(config, rows, words, frames):
    """With padding, a word outside the vocabulary, and a row that has no video."""
    source = torch.randint(4, WORDS, (rows, words))
    source[:, 0] = WORDS
    batch = Batch(source, (words - 2 * torch.arange(rows)).clamp(min=1))
    if not config.sees_video:
        return batch
    count = (frames - 3 * torch.arange(rows)).clamp(min=0)
    real = torch.arange(frames) < count[:, None]
    features = torch.randn(rows, frames, FEATURES) * real[..., None]
    return batch._replace(frames=features, frame_count=count, similarity=torch.rand(rows, frames) * real)


@pytest.mark.parametrize("runtime", [in_torch, in_onnxruntime])
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_the_same_cover_scores_and_log_probabilities(name, runtime):
    model, programs = exported(name)
    encoder, step = map(runtime, programs)
    for rows, length, frames in SHAPES:
        batch = batch_of(model.config, rows, length, frames)
        encoded = encoder({key: value for key, value in batch._asdict().items() if value is not None})
        encoding = model.encode(batch)
        if model.config.chooses_cover:
            torch.testing.assert_close(encoded["cover_scores"], model.selector(encoding, batch))

        # Each beam is fed a summary of its own. The oracle is the training path's loss of each word.
        targets = torch.randint(EOS, WORDS + 1, (rows, BEAMS, 4))
        targets[:, 0, 1] = WORDS
        words, stepwise = torch.full((rows, BEAMS), BOS), []
        carried = {key: encoded[key].repeat(1, BEAMS, 1) for key in ("state", "cell", "coverage")}
        fixed = {key: encoded[key] for key in ("values", "keys")}
        fixed |= {"source": batch.source, "source_length": batch.source_length}
        for following in targets.unbind(2):
            outputs = step({"words": words} | carried | fixed)
            stepwise.append(outputs["log_probs"].gather(2, following[..., None]))
            words, carried = following.contiguous(), {key: outputs[f"next_{key}"] for key in carried}
        for beam, target in enumerate(targets.unbind(1)):
            taught = batch._replace(target=target)
            pointer_inputs = model.decoder._teach(model.encode(taught), taught)[:3]
            loss = model.decoder.generator.loss(*pointer_inputs, batch.source, target, reduction="none")
            torch.testing.assert_close(torch.cat(stepwise, 2)[:, beam], -loss)
