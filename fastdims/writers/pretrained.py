"""A pretrained summariser that reads all of a text, however long.

Each passage is encoded by itself and the decoder attends to all of them at once (fusion in decoder), so
passages can also be encoded as they arrive. Beyond `SPAN` passages' worth, groups are summarised first.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdims.backbones.language import Reader
from fastdims.backbones.loading import (
    load_part,
    load_tokenizer,
    load_whole,
    loaded_once,
    loading,
    tokenized,
)
from fastdims.copy_head import has_copy_head, model_class
from fastdims.errors import InputError
from fastdims.inference.parts import Options
from fastdims.inference.story import Story
from fastdims.io.keys import model_state
from fastdims.runtime.device import fastest_dtype, pick_device
from fastdims.runtime.progress import progress
from fastdims.settings import DEFAULT_SUMMARIZER, Decoding
from fastdims.text.passages import passages
from fastdims.text.phrases import (
    HEADLINE_WORDS,
    as_headline,
    shorten,
    without_unfinished_end,
    without_unfinished_sentence,
)
from fastdims.text.words import clean
from fastdims.writers import bart_attention
from fastdims.writers.decoding import gather_own_settings, generation_options, task_settings
from fastdims.writers.writer import Draft, Writer, check_length, refuse_other_settings, text_name, window_on

SPAN = 4
"""The decoder attends to about this many times the encoder's length at most, which bounds its memory."""

ALREADY_SHORT = 40
"""In tokens. Asked to shorten less than this, the models invent."""

_BATCH_TOKENS = 12_288  # 0.6 GB of cached keys and values for BART-large
_MARKS = 2  # the start and end marks, which `max_length` counts
_HEADLINE_TOKENS = 48  # enough to tell where the first sentence, or its first phrases, end
_T5_CONTEXT = 512  # it has no position embeddings, and was trained on this many tokens


@dataclass(frozen=True)
class Encoded:
    """Passages that the encoder has read, end to end. Its length is in tokens."""

    states: Tensor
    """[tokens, width]."""
    token_ids: Tensor
    """[tokens], for a copy head to copy from."""

    def __len__(self) -> int:
        return len(self.token_ids)


class TextSummarizer(Writer):
    """Writes with any encoder-decoder of transformers, with or without a copy head. It loads on first use.

    Args:
        name: A folder or a Hub name.
        device: By default a GPU, if there is one.
        decoding: Changes to the model's own search.
        dtype: By default the fastest on the device.
        headline: Whether to keep only a summary's first sentence, with no full stop.

    Example:
        >>> [summary] = TextSummarizer("google-t5/t5-small")([article])
    """

    uses = frozenset({"summarizer"})

    def __init__(
        self,
        name: str = DEFAULT_SUMMARIZER,
        device: torch.device | str | None = None,
        decoding: Decoding | None = None,
        dtype: torch.dtype | None = None,
        headline: bool = False,
    ) -> None:
        self.headline = headline
        self.name, self.device, self.decoding = name, pick_device(device), decoding or Decoding()
        self.dtype = dtype or fastest_dtype(self.device)
        self.window = window_on(self.device)
        with loading(name, "a summariser") as transformers:
            config = load_part(transformers.AutoConfig, name)
            if not config.is_encoder_decoder:
                raise InputError(f"{name} is not a sequence-to-sequence model such as {DEFAULT_SUMMARIZER}")
            self.tokenizer = load_tokenizer(name)
            self._library_version = transformers.__version__
        self.reader = Reader.of(name, self.tokenizer)
        self.prefix = task_settings(config).get("prefix", "")
        self.context = _context(config, "encoder")
        """The most tokens that the encoder reads at once."""
        self.decoder_context = _context(config, "decoder")
        self.limit = self.context - len(self.tokenizer(self.prefix).input_ids)
        """What the prefix and the start and end marks leave of `context`."""
        self._running = threading.Lock()  # a search puts hooks on the model

    @classmethod
    def load(cls, options: Options) -> Self:
        refuse_other_settings(options.search, asdict(Decoding()), "pretrained")
        decoding = Decoding().change(options.search)
        return cls(
            options.summarizer or DEFAULT_SUMMARIZER, options.device, decoding, headline=options.headline
        )

    @property
    def identity(self) -> object:
        precision = self.device.type, str(self.dtype)
        settings = asdict(self.decoding), self.headline
        return self.name, model_state(self.name), settings, precision, self._library_version

    @loaded_once
    def model(self) -> Any:
        """The transformers model."""
        with loading(self.name, "a summariser") as transformers:
            config = load_part(transformers.AutoConfig, self.name)
            model = load_whole(model_class(config), self.name, self.dtype)
        gather_own_settings(model)
        bart_attention.install(model)
        return model.to(self.device).eval()

    def check(self, story: Story) -> None:
        self.checked(story.text, text_name(story))

    def write(self, stories: Sequence[Story]) -> list[Draft]:
        texts, prompts = [clean(story.text) for story in stories], [story.seen for story in stories]
        return [Draft(self._finished(summary)) for summary in self._summaries(texts, prompts)]

    def __call__(self, texts: Sequence[str], prompts: Sequence[str] | None = None) -> list[str]:
        """Summarises texts of any length.

        Args:
            texts: One too short to shorten is its own summary.
            prompts: One for each text. It opens each of that text's passages.

        Returns:
            A summary for each text.
        """
        summaries = self._summaries([self.checked(text) for text in texts], prompts or [""] * len(texts))
        return [self._finished(summary) for summary in summaries]

    def checked(self, text: str, what: str = "the text") -> str:
        """The text without invisible characters. An InputError, if the model cannot read it, names `what`."""
        check_length(text, what)
        self.reader.check(text := clean(text), what)
        return text

    def encode(self, text: str, prompt: str = "") -> Encoded:
        """Runs the encoder on every passage of `text`."""
        parts = [self.prefix + passage for passage in self._passages(text, prompt)]
        tokens = tokenized(self.tokenizer, parts).to(self.device)
        inputs = {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}
        if self.model.config.model_type == "led":  # it summarises with global attention on the first token
            inputs["global_attention_mask"] = torch.zeros_like(tokens.attention_mask)
            inputs["global_attention_mask"][:, 0] = 1
        with self._running:
            states = self.model.get_encoder()(**inputs).last_hidden_state
        unpadded = tokens.attention_mask.bool()
        return Encoded(states=states[unpadded], token_ids=tokens.input_ids[unpadded])

    def decode(self, parts: Sequence[Encoded]) -> str:
        """One summary of all that `encode` gave for the parts of a text."""
        whole = Encoded(
            states=torch.cat([part.states for part in parts]),
            token_ids=torch.cat([part.token_ids for part in parts]),
        )
        return self._finished(self._generate([whole], self._min_tokens(len(whole)))[0])

    def decoder_inputs(self, texts: Sequence[Encoded]) -> dict[str, Any]:
        """The keywords by which the model takes a batch of `encode`'s results."""
        from transformers.modeling_outputs import BaseModelOutput

        states = pad_sequence([text.states for text in texts], batch_first=True)
        mask = pad_sequence([torch.ones_like(text.token_ids) for text in texts], batch_first=True)
        inputs = {"encoder_outputs": BaseModelOutput(last_hidden_state=states), "attention_mask": mask}
        if has_copy_head(self.model.config):
            inputs["source_ids"] = pad_sequence([text.token_ids for text in texts], batch_first=True)
        return inputs

    def _finished(self, summary: str) -> str:
        if self.headline:
            return as_headline(summary, None if self.decoding.max_length else HEADLINE_WORDS)
        return summary

    def _as_it_is(self, text: str) -> str:
        """The summary of a text that is too short for the model."""
        text, limit = " ".join(text.split()), self.decoding.max_length
        return shorten(text, limit - _MARKS, self.reader.count) if limit else text

    def _summaries(self, texts: Sequence[str], prompts: Sequence[str]) -> list[str]:
        wholes = [f"{prompt} {text}".strip() for text, prompt in zip(texts, prompts, strict=True)]
        sizes = [self.reader.count(whole) for whole in wholes]
        summaries = [
            self._as_it_is(whole) if size < ALREADY_SHORT else ""
            for whole, size in zip(wholes, sizes, strict=True)
        ]
        short = sum(size < ALREADY_SHORT for size in sizes)
        with progress("Summarising", len(texts), done=short) as advance, torch.no_grad():
            for min_tokens, rows in self._batches(sizes):
                encoded = [self.encode(texts[row], prompts[row]) for row in rows]
                for row, summary in zip(rows, self._generate(encoded, min_tokens), strict=True):
                    summaries[row] = summary
                advance(len(rows))
        return summaries

    def _batches(self, sizes: list[int]) -> Iterator[tuple[int, list[int]]]:
        """A batch's rows share their minimum length, so that no summary depends on its neighbours."""
        by_minimum: dict[int, list[int]] = defaultdict(list)
        for row in sorted(range(len(sizes)), key=sizes.__getitem__):
            if sizes[row] >= ALREADY_SHORT:
                by_minimum[self._min_tokens(sizes[row])].append(row)
        for min_tokens, rows in by_minimum.items():
            batch: list[int] = []
            for row in rows:
                if batch and (len(batch) + 1) * sizes[row] > _BATCH_TOKENS:
                    yield min_tokens, batch
                    batch = []
                batch.append(row)
            yield min_tokens, batch

    def _passages(self, text: str, prompt: str) -> list[str]:
        """At most about `SPAN` of them, each of which starts with the prompt and fits the encoder."""
        count = self.reader.count
        if count(prompt) > self.limit // 2:  # it would leave no room, so it is read once
            text, prompt = f"{prompt} {text}", ""
        while (size := count(text)) > SPAN * self.limit:
            groups = passages(text, count, SPAN * self.limit)
            text = " ".join(self._summaries(groups, [""] * len(groups)))
            if count(text) >= size:
                raise InputError(f"{self.name} does not shorten text: fine-tune it, or lower max_length")
        if count(whole := f"{prompt} {text}".strip()) <= self.limit:
            return [whole]
        count_after_prompt = (lambda part: count(" " + part.lstrip())) if prompt else count
        parts = passages(text, count_after_prompt, self.limit - count(prompt))
        return [f"{prompt} {part}".strip() for part in parts]

    @property
    def _search(self) -> dict[str, Any]:
        wanted = self.decoding
        if self.headline:
            shortest = wanted.min_length or 0
            longest = wanted.max_length or shortest + _HEADLINE_TOKENS
            wanted = replace(wanted, min_length=shortest, max_length=longest)
        return generation_options(wanted, self.model.generation_config, self.decoder_context)

    def _min_tokens(self, text_tokens: int) -> int:
        quarter = text_tokens // 32 * 8  # in steps of 8, so that more texts share a batch
        return min(self._search["min_length"], quarter)

    @torch.no_grad()
    def _generate(self, texts: Sequence[Encoded], min_tokens: int) -> list[str]:
        search = self._search | {"min_length": min_tokens}
        with self._running, bart_attention.shared_by_beams(self.model, search["num_beams"]):
            rows = self.model.generate(**self.decoder_inputs(texts), **search)
        is_tight = self.decoding.max_length or self.headline  # a model's own limit holds several sentences
        mend = without_unfinished_end if is_tight else without_unfinished_sentence
        summaries = []
        for row in rows:
            summary = self.tokenizer.decode(row, skip_special_tokens=True).strip()
            if (row != self.tokenizer.pad_token_id).sum() >= search["max_length"] - 1:
                summary = mend(summary)
            summaries.append(summary)
        return summaries


def _context(config: Any, side: str) -> int:
    """The most tokens that the encoder or the decoder takes, by whichever name the architecture gives it."""
    names = f"max_{side}_position_embeddings", "max_position_embeddings", "n_positions"
    return next((length for name in names if (length := getattr(config, name, None))), _T5_CONTEXT)
