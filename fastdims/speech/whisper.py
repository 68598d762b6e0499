"""Whisper's encoder and decoder, run over the layers of a transformers model with nothing in between."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.nn.packed_linear import pack_linear_layers

_LARGEST_TOTAL = 1e30  # times any value, it still fits in bfloat16


class Memory:
    """The cross-attention keys and values of a batch of windows. Each is projected once and never moved.

    Args:
        config: The model's.
        capacity: The most windows that it will hold.
        like: A tensor of the type and on the device to use.
    """

    def __init__(self, config: Any, capacity: int, like: Tensor) -> None:
        heads, positions = config.decoder_attention_heads, config.max_source_positions
        width = config.d_model // heads
        self.keys = like.new_empty(config.decoder_layers, capacity, heads, width, positions)
        self.values = like.new_empty(config.decoder_layers, capacity, heads, positions, width)
        self.count = 0


class Step(NamedTuple):
    """What the decoder makes of the last token that it has read."""

    logits: Tensor
    """[rows, vocabulary]."""
    attention: Tensor
    """[rows, positions]: where in each window the alignment heads look."""


class Whisper:
    """The network. It holds no state, so threads may share it.

    Args:
        model: A `WhisperForConditionalGeneration` on its device. Its layers are changed.
    """

    def __init__(self, model: Any) -> None:
        self.config, self.encoder, self.decoder = model.config, model.model.encoder, model.model.decoder
        self.embeddings: Tensor = self.decoder.embed_tokens.weight
        self.alignment_heads = _alignment_heads(model)
        with torch.no_grad():
            for module in model.modules():
                if hasattr(module, "q_proj"):  # the scale of the scores goes into the queries' weights
                    module.q_proj.weight *= module.scaling
                    module.q_proj.bias *= module.scaling
        pack_linear_layers(model)
        self.output = model.proj_out

    @property
    def window_bytes(self) -> int:
        """What one window takes in a `Memory`."""
        config = self.config
        return 2 * config.decoder_layers * config.max_source_positions * self.embeddings[0].nbytes

    def encode(self, features: Tensor, memory: Memory) -> None:
        """Listens to one window.

        Args:
            features: [1, mel bins, 3000], its log-mel spectrogram.
            memory: Takes the window as its next row.
        """
        encoder = self.encoder
        states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features.to(self.embeddings)))))
        states = states[0].T.contiguous() + encoder.embed_positions.weight
        for layer in encoder.layers:
            attention, normed = layer.self_attn, layer.self_attn_layer_norm(states)
            queries, keys, values = (
                _split_heads(projection(normed), attention)
                for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            states += attention.out_proj(_merge_heads(_attend_to_all(queries, keys, values)))
            states += _feed_forward(layer, states)
        states = encoder.layer_norm(states)
        for index, layer in enumerate(self.decoder.layers):
            attention = layer.encoder_attn
            memory.keys[index, memory.count].flatten(0, 1).copy_(attention.k_proj(states).T)
            memory.values[index, memory.count] = _split_heads(attention.v_proj(states), attention)
        memory.count += 1


class Decoder:
    """Reads tokens for some of a `Memory`'s windows, and keeps what it has read.

    Args:
        whisper: The network.
        memory: The encoded windows.
        windows: Which of them its rows are.
    """

    def __init__(self, whisper: Whisper, memory: Memory, windows: list[int]) -> None:
        self.whisper, self.memory, self.length = whisper, memory, 0
        layers, _, heads, _, width = memory.values.shape
        longest = whisper.config.max_target_positions
        # On a CPU, attention for a single token is three times as fast in float32.
        dtype = torch.float32 if memory.values.is_cpu else memory.values.dtype
        self.cache = memory.values.new_empty(layers, 2, len(windows), heads, longest, width, dtype=dtype)
        self._attend_to(torch.tensor(windows, device=memory.keys.device))

    def keep(self, rows: Tensor) -> None:
        """Drops all rows but these, so that a finished window costs nothing."""
        self.cache[:, :, : len(rows), :, : self.length] = self.cache[:, :, rows, :, : self.length]
        self.cache = self.cache[:, :, : len(rows)]
        self._attend_to(self.windows[rows])

    def __call__(self, tokens: Tensor) -> Step:
        """Reads [rows, count] tokens. Only the first call may give more than one for each row."""
        decoder, start, end = self.whisper.decoder, self.length, self.length + tokens.shape[1]
        states = self.whisper.embeddings[tokens] + decoder.embed_positions.weight[start:end]
        aligned = []
        for index, layer in enumerate(decoder.layers):
            attention, normed = layer.self_attn, layer.self_attn_layer_norm(states)
            keys, values = self.cache[index, ..., :end, :]
            keys[:, :, start:] = _split_heads(attention.k_proj(normed), attention)
            values[:, :, start:] = _split_heads(attention.v_proj(normed), attention)
            queries = _split_heads(attention.q_proj(normed), attention).to(keys)
            mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=not start, scale=1)
            states += attention.out_proj(_merge_heads(mixed).to(states))

            attention = layer.encoder_attn
            queries = _split_heads(attention.q_proj(layer.encoder_attn_layer_norm(states)), attention)
            mixed, weights = self._listen(index, queries)
            aligned += [weights[:, head, -1] for head in self.whisper.alignment_heads[index]]
            states += attention.out_proj(_merge_heads(mixed))
            states += _feed_forward(layer, states)
        self.length = end
        logits = self.whisper.output(decoder.layer_norm(states[:, -1]))
        return Step(logits.float(), torch.stack(aligned).float().mean(0))

    def _attend_to(self, windows: Tensor) -> None:
        self.windows = windows
        _, capacity, heads, positions, width = self.memory.values.shape
        self._key_rows, self._value_rows = (
            torch.arange(capacity * heads * size, dtype=torch.int32, device=windows.device)
            .view(capacity, heads, size)[windows]
            .flatten(0, 1)
            for size in (width, positions)
        )

    def _listen(self, layer: int, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Cross-attention: its result, and its weights [rows, heads, tokens, positions]."""
        keys, values = self.memory.keys[layer], self.memory.values[layer]
        if queries.is_cpu and queries.shape[2] == 1:
            weights = _weighted_sums(keys, self._key_rows, queries).softmax(-1)
            return _weighted_sums(values, self._value_rows, weights), weights
        # Asking for the dropped rows too is cheaper than copying the keys and values of the rest.
        count = self.memory.count
        all_queries = queries.new_zeros(count, *queries.shape[1:]).index_copy_(0, self.windows, queries)
        weights = (all_queries @ keys[:count]).softmax(-1)
        return (weights @ values[:count])[self.windows], weights[self.windows]


def _weighted_sums(matrices: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """A vector times a matrix, for each head of some windows.

    On a CPU this reads the matrices as fast as memory allows: three times the speed of `bmm`, and ten
    times that of `scaled_dot_product_attention`.
    """
    sums = F.embedding_bag(rows, matrices.flatten(0, 2), mode="sum", per_sample_weights=weights.flatten(0, 2))
    return sums.view(*weights.shape[:3], -1)


def _attend_to_all(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Self-attention over [heads, positions, width]."""
    if queries.is_cpu and queries.dtype == torch.bfloat16:  # torch's fused kernel takes three times as long
        centered = keys - keys.mean(dim=1, keepdim=True)
        heads = zip(queries.contiguous(), centered.contiguous(), values.contiguous(), strict=True)
        return torch.stack([_attend_with_one_head(*head) for head in heads])
    return F.scaled_dot_product_attention(queries[None], keys[None], values[None], scale=1)[0]


def _attend_with_one_head(queries: Tensor, centered_keys: Tensor, values: Tensor) -> Tensor:
    """Each query's scores have a mean of 0, so their exponentials seldom need the largest taken off."""
    weights = (queries @ centered_keys.T).exp_()
    totals = weights.sum(-1, keepdim=True)
    if totals.max() < _LARGEST_TOTAL:
        return (weights @ values).div_(totals)
    return (queries @ centered_keys.T).softmax(-1) @ values


def _feed_forward(layer: Any, states: Tensor) -> Tensor:
    return layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(states))))


def _split_heads(states: Tensor, attention: Any) -> Tensor:
    return states.unflatten(-1, (attention.num_heads, -1)).transpose(-3, -2)


def _merge_heads(states: Tensor) -> Tensor:
    return states.transpose(-3, -2).flatten(-2)


def _alignment_heads(model: Any) -> list[list[int]]:
    """For each layer, the heads that follow the speech. If the model names none, all of its upper half."""
    layers, heads = model.config.decoder_layers, model.config.decoder_attention_heads
    named = getattr(model.generation_config, "alignment_heads", None) or []
    if named and all(layer < layers for layer, _ in named):  # a distilled model may list its teacher's
        return [[head for layer, head in named if layer == index] for index in range(layers)]
    return [list(range(heads)) if index >= layers // 2 else [] for index in range(layers)]
