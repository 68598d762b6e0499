"""The default writer, which hands each story to the one that suits its language."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from fastdims.backbones.language import foreign_language
from fastdims.backbones.loading import load_part, loaded_once, loading, state_before_use
from fastdims.errors import InputError
from fastdims.inference.parts import Options
from fastdims.inference.story import Story
from fastdims.runtime.device import fastest_dtype
from fastdims.settings import DEFAULT_HEADLINE_MODEL, DEFAULT_SUMMARIZER, Decoding
from fastdims.text.words import clean
from fastdims.writers.headline import LANGUAGES, HeadlineWriter
from fastdims.writers.lead import LeadWriter
from fastdims.writers.pretrained import TextSummarizer
from fastdims.writers.writer import Draft, Writer, check_length, refuse_other_settings, text_name, window_on


class AutoWriter(Writer):
    """Chooses a writer for each story, and loads its model when a story first needs it.

    An English summary comes from BART. English and Chinese headlines come from the instruction model, and
    in Chinese they stand in for summaries. Any other language gets its lead sentence, with a note.

    Args:
        options: Its `search` may hold the settings of `Decoding`.

    Example:
        >>> Summarizer.untrained(headline=True)([english, chinese])
    """

    uses = frozenset({"summarizer"})

    def __init__(self, options: Options) -> None:
        refuse_other_settings(options.search, asdict(Decoding()), "pretrained")
        self.options, self.decoding = options, Decoding().change(options.search)
        self.window = window_on(options.device)
        self.lead = LeadWriter(self.decoding.max_length, options.headline)

    @classmethod
    def load(cls, options: Options) -> Any:
        """A model that the user names writes every story, as the writer for its kind of model."""
        if not options.summarizer:
            return cls(options)
        if _config(options.summarizer).is_encoder_decoder:
            return TextSummarizer.load(options)
        return HeadlineWriter.load(options)

    @loaded_once
    def pretrained(self) -> TextSummarizer:
        """Writes English summaries."""
        return TextSummarizer(DEFAULT_SUMMARIZER, self.options.device, self.decoding)

    @loaded_once
    def instructed(self) -> HeadlineWriter:
        """Writes headlines."""
        return HeadlineWriter(DEFAULT_HEADLINE_MODEL, self.options.device, self.decoding)

    @property
    def identity(self) -> object:
        headline, device = self.options.headline, self.options.device
        names = [DEFAULT_HEADLINE_MODEL] if headline else [DEFAULT_HEADLINE_MODEL, DEFAULT_SUMMARIZER]
        models = [(name, state_before_use(name)) for name in names]
        precision = device.type, str(fastest_dtype(device))
        return models, headline, asdict(self.decoding), precision, version("transformers")

    def check(self, story: Story) -> None:
        self._writer_for(story).check(story)

    def write(self, stories: Sequence[Story]) -> list[Draft | InputError]:
        shares: dict[Writer, list[Story]] = defaultdict(list)
        for story in stories:
            shares[self._writer_for(story)].append(story)
        drafts: dict[Story, Draft | InputError] = {}
        for writer, share in shares.items():
            drafts.update(zip(share, writer.write(share), strict=True))
        return [drafts[story] for story in stories]

    def _writer_for(self, story: Story) -> Writer:
        if self not in story.shared:
            story.shared[self] = self._choose(story)
        return story.shared[self]

    def _choose(self, story: Story) -> Writer:
        check_length(story.text, text_name(story))
        language = foreign_language(clean(story.text)) or "en"
        if language == "en" and not self.options.headline:
            return self.pretrained
        if language in LANGUAGES:
            if not self.options.headline:
                story.note(f"No default model summarises this language ({language}), so this is a headline.")
            return self.instructed
        story.note(f"No default model writes this language ({language}), so this is the lead sentence.")
        return self.lead


def _config(name: str) -> Any:
    with loading(name, "a summariser") as transformers:
        return load_part(transformers.AutoConfig, name)
