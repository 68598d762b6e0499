"""DIMS as graphs that run without fastdims: its encoder, and one step of its decoder."""

from copy import deepcopy
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.nn import functional as F

from fastdims.errors import InputError
from fastdims.model.batch import Batch
from fastdims.model.config import BOS, UNK
from fastdims.model.dims import DIMS
from fastdims.ops.decoder.bundles import AttentionWeights, Carried, Memory
from fastdims.ops.decoder.step_plain import decoder_step

if TYPE_CHECKING:
    from torch.onnx import ONNXProgram

_AXES = {
    "source": {0: "batch", 1: "length"},
    "source_length": {0: "batch"},
    "frames": {0: "batch", 1: "candidates"},
    "frame_count": {0: "batch"},
    "similarity": {0: "batch", 1: "candidates"},
    "words": {0: "batch", 1: "beams"},
    "state": {0: "batch", 1: "beams"},
    "cell": {0: "batch", 1: "beams"},
    "coverage": {0: "batch", 1: "beams", 2: "length"},
    "values": {0: "batch", 2: "length"},
    "keys": {0: "batch", 2: "length"},
}
"""The axes of each input that may have any size."""

# Of the inputs that are traced. They differ, so that the tracer takes no two axes for one.
_BATCH, _BEAMS, _LENGTH, _CANDIDATES = 2, 3, 7, 11


def export_encoder(model: DIMS) -> ExportedProgram:
    """The encoder and the cover selector, for any batch, article length and number of frames.

    Args:
        model: It is copied to float32 on the CPU, in evaluation mode.

    Returns:
        A program that takes these fields of a `Batch` by name: `source` and `source_length`; with video,
        float32 `frames` and `frame_count`; and with an image-text backbone, `similarity`. It returns a dict
        with `cover_scores` [B, N] if the model chooses covers, and if it writes summaries, the inputs of
        `export_decoder_step` for one beam: `state`, `cell`, `coverage`, `values` and `keys`.

    Example:
        >>> torch.export.save(export_encoder(model), "encoder.pt2")
    """
    return _export(_Encoder(_ready(model)), _example_batch(model))


def export_decoder_step(model: DIMS) -> ExportedProgram:
    """One step of the decoder, for any batch, article length and number of beams K.

    Args:
        model: One that writes summaries. It is copied to float32 on the CPU, in evaluation mode.

    Returns:
        A program that takes by name the last `words` [B, K], which start as 2; each beam's `state`, `cell`
        and `coverage` [B, K, ...]; the encoder's `values` and `keys`; and the batch's `source` [B, S] and
        `source_length`. It returns a dict of `log_probs` [B, K, vocab_size + S], `next_state`, `next_cell`
        and `next_coverage`.

    Example:
        >>> torch.export.save(export_decoder_step(model), "step.pt2")
    """
    if not model.config.summary:
        raise InputError("the model only chooses covers, and has no decoder")
    model, batch = _ready(model), _example_batch(model)
    with torch.no_grad():
        encoded = _Encoder(model)(**batch)
    inputs = {"words": torch.full((_BATCH, _BEAMS), BOS)}
    inputs |= {name: encoded[name].repeat(1, _BEAMS, 1) for name in Carried._fields}
    inputs |= {
        name: (encoded | batch)[name].contiguous() for name in ("values", "keys", "source", "source_length")
    }
    return _export(_DecoderStep(model), inputs)


def to_onnx(program: ExportedProgram) -> "ONNXProgram":
    """Converts one of these programs, and keeps the names of its inputs and outputs. It needs `onnxscript`.

    Args:
        program: From `export_encoder` or `export_decoder_step`.

    Returns:
        The ONNX model, to `save`.

    Example:
        >>> to_onnx(export_encoder(model)).save("encoder.onnx")
    """
    outputs = list(program.call_spec.out_spec.context)
    axes = {name: _AXES[str(name)] for name in program.graph_signature.user_inputs}
    converted = torch.onnx.export(program, output_names=outputs, dynamic_shapes=axes, verbose=False)
    assert converted
    return converted


class _Encoder(nn.Module):
    def __init__(self, model: DIMS) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        source: Tensor,
        source_length: Tensor,
        frames: Tensor | None = None,
        frame_count: Tensor | None = None,
        similarity: Tensor | None = None,
    ) -> dict[str, Tensor]:
        model, config, outputs = self.model, self.model.config, {}
        batch = Batch(source, source_length)
        if frames is not None:
            # Whole segments and a spare one, or the tracer would fix the remainder and refuse one segment.
            count, size = frames.shape[1], config.segment_length
            padding = (count // size + 2) * size - count
            batch = batch._replace(
                frames=F.pad(frames, (0, 0, 0, padding)),
                frame_count=frame_count,
                similarity=None if similarity is None else F.pad(similarity, (0, padding)),
            )
        encoding = model.encode(batch)
        if config.chooses_cover:
            outputs["cover_scores"] = model.selector(encoding, batch).index_select(1, torch.arange(count))
        if config.summary:
            initial, memory, _ = model.decoder.start(encoding, batch)
            outputs |= {
                "state": initial[:, None],
                "cell": initial.new_zeros(source.shape[0], 1, config.hidden_size),
                "coverage": initial.new_zeros(source.shape[0], 1, source.shape[1]),
                "values": memory.values,
                "keys": memory.keys,
            }
        return outputs


class _DecoderStep(nn.Module):
    def __init__(self, model: DIMS) -> None:
        super().__init__()
        self.embedding, self.decoder = model.embedding, model.decoder

    def forward(
        self,
        words: Tensor,
        state: Tensor,
        cell: Tensor,
        coverage: Tensor,
        values: Tensor,
        keys: Tensor,
        source: Tensor,
        source_length: Tensor,
    ) -> dict[str, Tensor]:
        decoder = self.decoder
        step = decoder_step(
            words=words,
            carried=Carried(state=state, cell=cell, coverage=coverage),
            memory=Memory(values=values, keys=keys, lengths=source_length),
            attention=AttentionWeights(
                decoder.query.weight, decoder.query.bias, decoder.score, decoder.coverage
            ),
            weights=decoder.step_weights(self.embedding.weight),
            unknown=UNK,
            sigmoid_readout=decoder.config.output_activation == "sigmoid",
        )
        extended_size = decoder.config.vocab_size + source.shape[1]
        return {
            "log_probs": decoder.generator(
                step.hidden, step.gate_logit, step.attention, source, extended_size
            ),
            "next_state": step.state,
            "next_cell": step.cell,
            "next_coverage": step.coverage,
        }


def _ready(model: DIMS) -> DIMS:
    return deepcopy(model).to("cpu", torch.float32).eval().requires_grad_(False)


def _example_batch(model: DIMS) -> dict[str, Tensor]:
    config = model.config
    inputs = {"source": torch.full((_BATCH, _LENGTH), UNK), "source_length": torch.full((_BATCH,), _LENGTH)}
    if config.sees_video:
        inputs["frames"] = torch.ones(_BATCH, _CANDIDATES, config.frame_feature_size)
        inputs["frame_count"] = torch.full((_BATCH,), _CANDIDATES)
    if config.chooses_cover and config.pretrained_similarity:
        inputs["similarity"] = torch.zeros(_BATCH, _CANDIDATES)
    return inputs


def _export(module: nn.Module, inputs: dict[str, Tensor]) -> ExportedProgram:
    shapes = {name: dict.fromkeys(_AXES[name], Dim.DYNAMIC) for name in inputs}
    return torch.export.export(module.eval(), (), inputs, dynamic_shapes=shapes)
