"""Refuses text that a model cannot read: it would answer all the same, with nonsense."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

from fastdims.backbones.loading import optional
from fastdims.errors import InputError

ENGLISH_VOCABULARIES = {
    (50265, (5, 9)),  # BART and LED
    (96103, (109, 113)),  # Pegasus
    (32100, (8, 13)),  # T5
    (49408, (518, 539)),  # CLIP
    (32000, (260, 267)),  # the first SigLIP
}
"""A vocabulary's size, and its ids for "the" and "of". Copies have both, under any name. A vocabulary that
was learned anew for another language often has the same size, but not the ids."""

# In odds against English. Of 3,900 YouCook2 steps the most foreign-looking has 87 ("add dal makhni masala
# and mix"), and one short sentence of Dutch has 450.
_FOREIGN_ODDS = 200
_UNREADABLE_SHARE = 0.2
_ADVICE = (
    "use the default models, which read many languages, or name others with --summarizer and "
    "--image-text-model, or train a model for the language with `fastdims train`"
)
# The identifier takes some standard Chinese and Arabic for these varieties of them.
_STANDARD_LANGUAGE = {"wuu": "zh", "yue": "zh", "ary": "ar", "arz": "ar"}


@dataclass
class Reader:
    """How a model reads text."""

    name: str
    tokenize: Callable[[str], list[int]]
    """All of a text, without start and end marks."""
    english_only: bool
    unknown_id: int | None = None

    @classmethod
    def of(cls, name: str, tokenizer: Any) -> Self:
        """For the model `name`, from its transformers tokenizer."""
        tokenize = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        english_only = (len(tokenizer), tuple(tokenize(" the of"))) in ENGLISH_VOCABULARIES
        return cls(name, tokenize, english_only, tokenizer.unk_token_id)

    def count(self, text: str) -> int:
        """The number of tokens in `text`."""
        return len(self.tokenize(text))

    def check(self, text: str, what: str = "the text") -> None:
        """Raises InputError, which says what to use instead, unless the model can read `text`."""
        if self.english_only and (language := foreign_language(text)):
            raise InputError(
                f"{what} is not in English ({language}), and {self.name} reads nothing else: {_ADVICE}"
            )
        ids = self.tokenize(text)
        if sum(token == self.unknown_id for token in ids) > _UNREADABLE_SHARE * len(ids):
            raise InputError(f"{self.name} has no tokens for much of {what}, so cannot read it: {_ADVICE}")


def foreign_language(text: str) -> str | None:
    """The ISO 639 code of a text that is clearly not English."""
    language = _clearly_foreign(text)
    return language and _STANDARD_LANGUAGE.get(language, language)


def _clearly_foreign(text: str) -> str | None:
    letters = [character for character in text if character.isalpha()]
    other_scripts = "".join(letter for letter in letters if letter > "\u036f")
    if len(other_scripts) > _UNREADABLE_SHARE * len(letters):  # English beside it would hide it
        return _identifier().classify(other_scripts)[0]
    chances = dict(_identifier().rank(text))
    likeliest = max(chances, key=chances.__getitem__)
    return likeliest if chances[likeliest] > _FOREIGN_ODDS * chances["en"] else None


@cache
def _identifier() -> Any:
    langid = optional("py3langid.langid")
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
