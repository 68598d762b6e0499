"""A pretrained summariser that reads all of a text, however long.

Each passage is encoded by itself and the decoder attends to all of them at once (fusion in decoder), so
passages can also be encoded as they arrive. Beyond `SPAN` passages' worth, groups are summarised first.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdims.backbones.language import Reader
from fastdims.backbones.loading import load_whole, loading, optional
from fastdims.errors import InputError
from fastdims.runtime.device import fastest_dtype, pick_device
from fastdims.runtime.progress import progress
from fastdims.settings import DEFAULT_SUMMARIZER
from fastdims.text.passages import passages
from fastdims.text.words import clean, split_sentences
from fastdims.writers import bart_attention

SPAN = 4
"""The decoder attends to about this many times the encoder's length at most, which bounds its memory."""

MAX_CHARACTERS = 1_000_000
"""Some 18 hours of speech."""

ALREADY_SHORT = 40  # tokens: asked to shorten less than this, the models invent
_BATCH_TOKENS = 12_288  # 0.6 GB of cached keys and values for BART-large


@dataclass(frozen=True)
class Decoding:
    """None takes the model's own setting."""

    beams: int | None = None
    min_tokens: int | None = None
    """Lowered for a short text, to a quarter of its length."""
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("beams", 1), ("min_tokens", 0), ("max_tokens", 4)):
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"{name} must be at least {least}, not {value}")


class TextSummarizer:
    """Any encoder-decoder model of transformers, by hub name or folder. Its weights load on first use."""

    def __init__(
        self,
        name: str = DEFAULT_SUMMARIZER,
        device: torch.device | str | None = None,
        decoding: Decoding | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.name, self.device, self.decoding = name, pick_device(device), decoding or Decoding()
        self.dtype = dtype or fastest_dtype(self.device)
        with loading(name, "a summariser") as transformers:
            config = transformers.AutoConfig.from_pretrained(name)
            if not config.is_encoder_decoder:
                raise InputError(f"{name} is not a sequence-to-sequence model such as {DEFAULT_SUMMARIZER}")
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.reader = Reader.of(name, self.tokenizer)
        self.prefix = (
            (getattr(config, "task_specific_params", None) or {}).get("summarization", {}).get("prefix", "")
        )
        # T5 has no position embeddings, and was trained on 512 tokens.
        self.context: int = getattr(config, "max_position_embeddings", 512)
        self.limit = self.context - len(self.tokenizer(self.prefix).input_ids)

    @cached_property
    def model(self) -> Any:
        with loading(self.name, "a summariser") as transformers:
            model = load_whole(transformers.AutoModelForSeq2SeqLM, self.name, self.dtype)
        bart_attention.install(model)
        return model.to(self.device).eval()

    def __call__(self, texts: Sequence[str], prompts: Sequence[str] | None = None) -> list[str]:
        """A text's prompt, if it has one, opens each of its passages."""
        inputs = list(zip(map(self.checked, texts), prompts or [""] * len(texts), strict=True))
        sizes = [self.reader.count(f"{prompt} {text}".strip()) for text, prompt in inputs]
        summaries = [" ".join(f"{prompt} {text}".split()) for text, prompt in inputs]
        # A batch's rows share their minimum length, so that no summary depends on its neighbours.
        batches: dict[int, list[list[int]]] = defaultdict(lambda: [[]])
        for row in sorted(range(len(texts)), key=sizes.__getitem__):
            if sizes[row] >= ALREADY_SHORT:
                group = batches[self._min_tokens(sizes[row])]
                if group[-1] and (len(group[-1]) + 1) * sizes[row] > _BATCH_TOKENS:
                    group.append([])
                group[-1].append(row)
        with progress("Summarising", len(texts), sum(size < ALREADY_SHORT for size in sizes)) as advance:
            for minimum, group in batches.items():
                for rows in group:
                    with torch.no_grad():
                        states = [self.encode(*inputs[row]) for row in rows]
                    for row, summary in zip(rows, self._generate(states, minimum), strict=True):
                        summaries[row] = summary
                    advance(len(rows))
        return summaries

    def checked(self, text: str, what: str = "the text") -> str:
        """The text without invisible characters, if the model can read it."""
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{what} is longer than the limit of {MAX_CHARACTERS:,} characters")
        self.reader.check(text := clean(text), what)
        return text

    def encode(self, text: str, prompt: str = "") -> Tensor:
        """[tokens, width]: the encoder's states for every passage of `text`, end to end."""
        count = self.reader.count
        if count(prompt) > self.limit // 2:  # it would leave no room, so it is read once
            text, prompt = f"{prompt} {text}", ""
        while (size := count(text)) > SPAN * self.limit:
            text = " ".join(self(passages(text, count, SPAN * self.limit)))
            if count(text) >= size:
                raise InputError(f"{self.name} does not shorten text: fine-tune it, or lower max_tokens")
        parts = [f"{prompt} {text}".strip()]
        if count(parts[0]) > self.limit:
            count_after = (lambda part: count(" " + part.lstrip())) if prompt else count
            parts = [
                f"{prompt} {part}".strip() for part in passages(text, count_after, self.limit - count(prompt))
            ]
        inputs = self.tokenizer([self.prefix + part for part in parts], padding=True, return_tensors="pt")
        ids, mask = inputs.input_ids.to(self.device), inputs.attention_mask.to(self.device)
        return self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state[mask.bool()]

    def decode(self, states: Tensor) -> str:
        return self._generate([states], self._min_tokens(len(states)))[0]

    def decoder_inputs(self, states: list[Tensor]) -> dict[str, Any]:
        padded = pad_sequence(states, batch_first=True)
        mask = pad_sequence([row.new_ones(len(row), dtype=torch.long) for row in states], batch_first=True)
        outputs = optional("transformers.modeling_outputs").BaseModelOutput(last_hidden_state=padded)
        return {"encoder_outputs": outputs, "attention_mask": mask}

    @property
    def _beams(self) -> int:
        return self.decoding.beams or self.model.generation_config.num_beams or 1

    @property
    def _max_tokens(self) -> int:
        own = self.model.generation_config.max_length or 0
        # 20 is the library's placeholder, in models that were not tuned to summarise.
        return min(self.decoding.max_tokens or (own if own > 20 else 142), self.context)

    def _min_tokens(self, size: int) -> int:
        wanted = self.decoding.min_tokens
        if wanted is None:
            wanted = self.model.generation_config.min_length or 0
        return min(wanted, size // 32 * 8, self._max_tokens - 1)

    @torch.no_grad()
    def _generate(self, states: list[Tensor], min_tokens: int) -> list[str]:
        settings = {"num_beams": self._beams, "min_length": min_tokens, "max_length": self._max_tokens}
        if self._beams == 1:
            settings |= {"early_stopping": False, "length_penalty": 1}
        with bart_attention.shared_by_beams(self.model, self._beams):
            rows = self.model.generate(**self.decoder_inputs(states), **settings, do_sample=False)
        summaries = []
        for row in rows:
            summary = self.tokenizer.decode(row, skip_special_tokens=True).strip()
            if (row != self.tokenizer.pad_token_id).sum() >= self._max_tokens - 1:
                summary = _without_unfinished_sentence(summary)
            summaries.append(summary)
        return summaries


def _without_unfinished_sentence(summary: str) -> str:
    sentences = split_sentences(summary)
    if len(sentences) < 2 or summary.rstrip("\"'”’)").endswith(tuple(".!?。！？")):
        return summary
    return summary.removesuffix(sentences[-1]).strip()
