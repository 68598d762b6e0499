"""Headlines from a small instruction model, which points: it writes with the article's own words."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NamedTuple, Self

import torch

from fastdims.backbones.language import Reader, foreign_language
from fastdims.backbones.loading import load_part, load_tokenizer, load_whole, loaded_once, loading
from fastdims.errors import InputError
from fastdims.inference.parts import Options
from fastdims.inference.story import Story
from fastdims.io.keys import model_state
from fastdims.runtime.device import fastest_dtype, pick_device
from fastdims.runtime.progress import track
from fastdims.settings import DEFAULT_HEADLINE_MODEL, Decoding
from fastdims.text.passages import opening
from fastdims.text.phrases import HEADLINE_WORDS, count_words
from fastdims.text.tenses import present_forms
from fastdims.text.words import clean, split_words
from fastdims.writers.instructed.lexicon import Lexicon
from fastdims.writers.instructed.prompts import EXTRA_WORDS, Chat, Request, request_for
from fastdims.writers.instructed.search import Search
from fastdims.writers.instructed.tree import Cache, Tree, TreeModel
from fastdims.writers.lead import LeadWriter
from fastdims.writers.writer import Draft, Writer, check_length, refuse_other_settings, text_name

LANGUAGES = frozenset({"en", "zh"})
"""Those that the default model writes well. In others that its card lists, it often garbles a line."""

NEWS_TOKENS = 128
"""How much of an article a headline is written from. News puts its point first."""
SPEECH_TOKENS = 256
"""The same for a transcript, which is slower to come to its point."""

_KIND = "an instruction model"
_DEFAULTS = Decoding(min_length=0, length_penalty=1.0, no_repeat_ngram=3)
# An English headline recasts its sentence. In other languages the model does better to keep close to it.
_ENGLISH_BEAMS, _OTHER_BEAMS = 2, 4
_ENGLISH_JUMP_COST, _OTHER_JUMP_COST = 0.0, 1.0
_ALREADY_SHORT = 7  # in words: such a text is its own headline


class Task(NamedTuple):
    """What the model is given for one story."""

    request: Request
    lexicon: Lexicon
    beams: int


class HeadlineWriter(Writer):
    """Writes with a causal instruction model of transformers, which loads on first use.

    Args:
        name: A folder or a Hub name.
        device: By default a GPU, if there is one.
        decoding: Changes to the search. Its lengths and repeats count words and punctuation marks.
        dtype: By default the fastest on the device.

    Example:
        >>> Summarizer.untrained(writer="headline")(article).summary
    """

    uses = frozenset({"summarizer"})
    window = 8

    def __init__(
        self,
        name: str = DEFAULT_HEADLINE_MODEL,
        device: torch.device | str | None = None,
        decoding: Decoding | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.name, self.device = name, pick_device(device)
        self.dtype = dtype or fastest_dtype(self.device)
        self.decoding = _with_defaults(decoding or Decoding())
        with loading(name, _KIND) as transformers:
            if load_part(transformers.AutoConfig, name).is_encoder_decoder:
                raise InputError(f"{name} is not a causal instruction model such as {DEFAULT_HEADLINE_MODEL}")
            tokenizer = load_tokenizer(name)
            self.chat, self.reader = Chat(tokenizer, name), Reader.of(name, tokenizer)
            self._library_version = transformers.__version__
        self._lead = LeadWriter(self.decoding.max_length, headline=True)
        self._prompts: dict[Request, tuple[Cache, list[int]]] = {}

    @classmethod
    def load(cls, options: Options) -> Self:
        refuse_other_settings(options.search, asdict(Decoding()), "headline")
        decoding = Decoding().change(options.search)
        return cls(options.summarizer or DEFAULT_HEADLINE_MODEL, options.device, decoding)

    @property
    def identity(self) -> object:
        settings, precision = asdict(self.decoding), (self.device.type, str(self.dtype))
        return self.name, model_state(self.name), settings, precision, self._library_version

    @loaded_once
    def model(self) -> TreeModel:
        """The model, ready to run."""
        with loading(self.name, _KIND) as transformers:
            model = load_whole(transformers.AutoModelForCausalLM, self.name, self.dtype)
            return TreeModel(model.to(self.device).eval(), self.name)

    def check(self, story: Story) -> None:
        check_length(story.text, text_name(story))
        self.reader.check(self._source(story), text_name(story))

    def write(self, stories: Sequence[Story]) -> list[Draft]:
        # One at a time: in bfloat16 a batch's shape changes the rounding, and so sometimes the words.
        return [Draft(self._write(story)) for story in track(stories, "Writing")]

    def task(self, story: Story) -> Task:
        """Prepares a story for the model.

        Args:
            story: One that has passed `check`.

        Returns:
            What the model is asked, what it reads, and what it may write.

        Example:
            >>> allowed_tokens = writer.task(story).lexicon.vocabulary
        """
        source = self._source(story)
        language = foreign_language(source) or "en"
        extra_words = list(EXTRA_WORDS.get(language, ()))
        if language == "en":
            extra_words += [form for word in split_words(source) for form in present_forms(word)]
        lexicon = Lexicon(
            source,
            extra_words,
            encode=self.chat.encode,
            end=self.chat.end,
            limits=self.decoding,
            jump_cost=_ENGLISH_JUMP_COST if language == "en" else _OTHER_JUMP_COST,
        )
        beams = self.decoding.beams or (_ENGLISH_BEAMS if language == "en" else _OTHER_BEAMS)
        return Task(
            request=request_for(language, is_speech=not story.row.content), lexicon=lexicon, beams=beams
        )

    def search(self, task: Task) -> Search:
        """Has the model read a task. The instruction and the examples are read only once.

        Args:
            task: From `task`.

        Returns:
            The search for its answer, ready to run.

        Example:
            >>> writer.search(writer.task(story)).best()
        """
        if task.request not in self._prompts:  # threads that race here store the same thing
            before, after = self.chat.around_article(task.request)
            self._prompts[task.request] = self.model.read(before), after
        prefix, after = self._prompts[task.request]
        tree = Tree(self.model, prefix, task.lexicon.source_tokens + after, task.lexicon.vocabulary)
        return Search(tree, task.lexicon, task.beams, self.decoding.length_penalty or 0)

    def _source(self, story: Story) -> str:
        limit = NEWS_TOKENS if story.row.content else SPEECH_TOKENS
        text = opening(clean(story.text), self.chat.count, limit)
        if not story.seen or foreign_language(text):  # what is seen is told in English
            return text
        return f"{opening(clean(story.seen), self.chat.count, NEWS_TOKENS)} {text}".strip()

    def _write(self, story: Story) -> str:
        source = self._source(story)
        if count_words(source) <= _ALREADY_SHORT:
            return self._lead.lead(source)
        if text := self.search(self.task(story)).best():
            return text
        story.note("The model found nothing to write within its limits, so this is the lead sentence.")
        return self._lead.lead(source)


def _with_defaults(wanted: Decoding) -> Decoding:
    given = {name: value for name, value in asdict(wanted).items() if value is not None}
    room = HEADLINE_WORDS + (wanted.min_length or 0)  # the user's minimum wins over our maximum
    return replace(_DEFAULTS, **{"max_length": room} | given)
