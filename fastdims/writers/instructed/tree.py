"""Runs a causal model of transformers on a tree of continuations that share one prompt.

Every token that was fed keeps one slot in one cache, and attends to the prompt and to its own ancestors. So
beams copy and reorder nothing, and a guess at the next few tokens rides in the same pass over the weights.
"""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastdims.backbones.loading import optional
from fastdims.errors import InputError
from fastdims.nn.packed_linear import pack_linear_layers

Path = tuple[int, ...]
"""The tokens after the prompt."""

_ATTENTION = "fastdims_tree"
_SPARE_SLOTS = 192


class _Pass(NamedTuple):
    cache: "Cache"
    mask: Tensor
    """[new tokens, last slots], to add to the scores."""
    rows: Tensor
    """[tokens that may be written, width]: those rows of the output matrix."""
    bias: Tensor | None


_PASS: ContextVar[_Pass] = ContextVar("pass")  # each thread has its own


class Cache:
    """The keys and values of the tokens that were fed.

    Args:
        prefix: It starts as a copy of this one.
    """

    def __init__(self, prefix: "Cache | None" = None) -> None:
        self.positions: list[int] = list(prefix.positions) if prefix else []
        """Of each slot's token, in its own sequence."""
        self.layers: dict[int, Tensor] = {}
        """Each [2, key heads, capacity, head width]."""
        self._prefix = prefix.layers if prefix else {}

    def store(self, layer: int, key: Tensor, value: Tensor) -> Tensor:
        """Puts [1, key heads, new tokens, head width] in the last slots, and returns all the slots."""
        _, heads, count, width = key.shape
        end, held = len(self.positions), self.layers.get(layer)
        start = end - count
        if held is None or held.shape[2] < end:
            earlier = self._prefix.get(layer) if held is None else held
            held = self.layers[layer] = key.new_empty(2, heads, end + _SPARE_SLOTS, width)
            if earlier is not None:
                held[:, :, :start] = earlier[:, :, :start]
        held[:1, :, start:end] = key
        held[1:, :, start:end] = value
        return held[:, :, :end]


class TreeModel:
    """Takes over a causal model, which then runs only through this. Threads may share it.

    Args:
        model: Each of its layers must mix tokens by attention alone.
        name: For messages.
    """

    def __init__(self, model: Any, name: str) -> None:
        optional("transformers").AttentionInterface.register(_ATTENTION, _attend)
        model.set_attn_implementation(_ATTENTION)
        self.model, self.head = model, model.get_output_embeddings()
        model.set_output_embeddings(_ChosenRows())
        pack_linear_layers(model)
        if len(self.read([0]).layers) != model.config.get_text_config().num_hidden_layers:
            raise InputError(f"{name} has layers without attention, which the headline writer cannot run")

    def read(self, tokens: Sequence[int]) -> Cache:
        """The cache of a prefix that many prompts start with."""
        cache = Cache()
        self.feed(cache, tokens, range(len(tokens)), np.tri(len(tokens), dtype=bool), *self.rows([0]), keep=1)
        return cache

    def rows(self, vocabulary: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """The output layer's weights and biases for just these tokens."""
        index, bias = torch.tensor(vocabulary, device=self.model.device), self.head.bias
        return self.head.weight.detach()[index], None if bias is None else bias.detach()[index]

    @torch.inference_mode()
    def feed(
        self,
        cache: Cache,
        tokens: Sequence[int],
        positions: Iterable[int],
        visible: np.ndarray,
        rows: Tensor,
        bias: Tensor | None,
        keep: int,
    ) -> np.ndarray:
        """Adds tokens to the cache.

        Args:
            cache: It grows by the tokens.
            tokens: N ids.
            positions: Each one's position in its own sequence.
            visible: [N, M]: which of the last M slots, with theirs, each attends to. It sees all before.
            rows: [V, width], from `rows`.
            bias: [V] or None, from `rows`.
            keep: For how many of the last tokens a prediction is wanted.

        Returns:
            [keep, V]: the next token's log-probabilities, among those V.
        """
        device = self.model.device
        mask = torch.where(torch.from_numpy(visible), 0, -torch.inf).to(device, rows.dtype)
        cache.positions += positions
        reset = _PASS.set(_Pass(cache=cache, mask=mask, rows=rows, bias=bias))
        try:
            logits = self.model(
                input_ids=torch.tensor([tokens], device=device),
                position_ids=torch.tensor([cache.positions[-len(tokens) :]], device=device),
                attention_mask=mask[None, None],  # with this, the library builds none
                use_cache=False,
                logits_to_keep=keep,
            ).logits
        finally:
            _PASS.reset(reset)
        return logits[0, -keep:].float().log_softmax(-1).cpu().numpy()


class Tree:
    """One prompt's continuations.

    Args:
        model: Runs them.
        prefix: What `model.read` gave for the start of the prompt. It is left as it is.
        prompt: The rest of the prompt.
        vocabulary: The V tokens that may be written.

    Attributes:
        log_probs: [V] for each path that was fed, and for the empty one.
    """

    def __init__(
        self, model: TreeModel, prefix: Cache, prompt: Sequence[int], vocabulary: Sequence[int]
    ) -> None:
        self._model, self._cache, self._rows = model, Cache(prefix), model.rows(vocabulary)
        self._root = len(prefix.positions) + len(prompt)
        positions, causal = range(len(prefix.positions), self._root), np.tri(len(prompt), dtype=bool)
        [first] = model.feed(self._cache, prompt, positions, causal, *self._rows, keep=1)
        self.log_probs: dict[Path, np.ndarray] = {(): first}
        self._slots: dict[Path, list[int]] = {(): []}  # of each path's tokens, counted from the root

    def grow(self, paths: Iterable[Path]) -> None:
        """Feeds the last token of each new path, in one pass. A path comes after its parent."""
        new = [path for path in dict.fromkeys(paths) if path not in self.log_probs]
        used = len(self._cache.positions) - self._root
        visible = np.zeros((len(new), used + len(new)), dtype=bool)
        for index, path in enumerate(new):
            self._slots[path] = [*self._slots[path[:-1]], used + index]
            visible[index, self._slots[path]] = True
        tokens, positions = [path[-1] for path in new], [self._root + len(path) - 1 for path in new]
        log_probs = self._model.feed(self._cache, tokens, positions, visible, *self._rows, keep=len(new))
        self.log_probs.update(zip(new, log_probs, strict=True))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **options: Any
) -> tuple[Tensor, None]:
    """From [1, heads, N, width] to [1, N, heads, width]. In bfloat16 on a CPU this beats fused attention."""
    current = _PASS.get()
    keys, values = current.cache.store(module.layer_idx, key, value)
    _, heads, count, width = query.shape
    scaled = query * (options.get("scaling") or width**-0.5)
    # Heads that share keys become more queries of one head.
    scores = (scaled.reshape(len(keys), -1, width) @ keys.mT).view(heads, count, -1)
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    if window := options.get("sliding_window"):
        positions = torch.tensor(current.cache.positions, device=query.device)
        scores.masked_fill_(positions[-count:, None] - positions >= window, -torch.inf)
    scores[..., -current.mask.shape[1] :] += current.mask
    output = scores.softmax(-1).view(len(keys), -1, keys.shape[1]) @ values
    return output.view(1, heads, count, width).transpose(1, 2), None


class _ChosenRows(nn.Module):
    """Stands in for the output layer, so that the model still scales or caps the logits in its own way."""

    def forward(self, states: Tensor) -> Tensor:
        current = _PASS.get()
        return nn.functional.linear(states, current.rows, current.bias)
