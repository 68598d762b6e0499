"""What the instruction model is asked. The examples are made up; they show it the length and the style."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastdims.errors import InputError


class Example(NamedTuple):
    """An article with its headline."""

    article: str
    headline: str


@dataclass(frozen=True)
class Request:
    """How to ask for a headline."""

    instruction: str
    cue: str
    """It opens each answer, so the model neither greets nor changes language."""
    examples: tuple[Example, ...]


_ENGLISH = (
    Example(
        "The city council of Leeds voted on Tuesday to close two of its oldest swimming pools next spring, "
        "saying that repairs would cost £4 million. Campaigners said they would appeal.",
        headline="Leeds council votes to close two swimming pools",
    ),
    Example(
        "At least 14 people were killed and dozens injured when a passenger train derailed in northern Peru "
        "early on Sunday, officials said. Heavy rain had weakened the track.",
        headline="Train derails in Peru, killing at least 14",
    ),
    Example(
        "hi everyone welcome back so a lot of you asked and today I am going to show you how to fix a flat "
        "bike tyre at home okay so first you need two levers and a patch",
        headline="How to fix a flat bike tyre at home",
    ),
    Example(
        "Maria Okafor, the novelist who won the Harlow Prize in 1998, has died at her home in Lagos, her "
        "publisher announced yesterday. She was 81.",
        headline="Novelist Maria Okafor dies at 81",
    ),
)
_SPOKEN = (
    Example(
        "hey guys it's Dana and welcome back to my channel it has been such a cold week here you know so I "
        "thought we would knit a wool scarf together it's really easy and all you need is two needles",
        headline="How to knit a wool scarf",
    ),
    Example(
        "okay is this on good morning thanks for coming um so as many of you have heard the library will "
        "close in June for repairs to the roof and we hope to be back by the autumn questions later",
        headline="Library to close in June for roof repairs",
    ),
    Example(
        "so my uncle taught me this one years ago and I just love it first grab some lemons and sugar and "
        "cold water that's all there is to homemade lemonade don't forget to subscribe now squeeze them",
        headline="Homemade lemonade",
    ),
)
_CHINESE = (
    Example(
        "记者从省交通运输厅了解到，今年上半年，全省港口货物吞吐量达到4.2亿吨，同比增长7.5%。其中，外贸货物增长较快。",
        headline="上半年全省港口货物吞吐量同比增长7.5%",
    ),
    Example(
        "第六届国际茶业博览会今天（4月12日）在福建福州开幕，来自30多个国家的800家企业参展。",
        headline="第六届国际茶业博览会在福州开幕",
    ),
    Example(
        "据当地媒体报道，秘鲁北部9日发生一起列车脱轨事故，目前已造成14人死亡。秘鲁交通部长当天表示，将彻查事故原因。",
        headline="秘鲁北部发生列车脱轨事故 造成14人死亡",
    ),
)

EXTRA_WORDS = {
    "en": (
        "to",
        "of",
        "in",
        "for",
        "on",
        "at",
        "as",
        "over",
        "after",
        "and",
        "with",
        "by",
        "from",
        "is",
        "says",
        ",",
        ":",
    ),
    "zh": ("在", "称", "将", "与", "和", "的", "已"),
}
"""By language, the function words that may be written though the article lacks them."""

_ARTICLE = "ARTICLE_GOES_HERE"


def request_for(language: str, is_speech: bool) -> Request:
    """Chinese is asked for in Chinese, and every other language in English, as news or as speech."""
    if language == "zh":
        return Request("用原文的词语，为下面的新闻写一个简短的标题。", "标题：", _CHINESE)
    if is_speech:
        return Request("Write a short title that says what this video is about.", "Title: ", _SPOKEN)
    return Request(
        "Write a short headline for this news article, using its own words.", "Headline: ", _ENGLISH
    )


class Chat:
    """Turns requests and articles into tokens, in a model's own chat format.

    Args:
        tokenizer: The model's, from `load_tokenizer`.
        name: For messages.

    Attributes:
        end: The token that ends an answer.
    """

    def __init__(self, tokenizer: Any, name: str) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"{name} is not an instruction model: its tokenizer has no chat template")
        self._tokenizer = tokenizer
        self._controls = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and token_id != tokenizer.unk_token_id
        }
        starts = (f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in self._controls.values())
        self._start_of_control = re.compile("|".join(starts) or "(?!)")
        after_answer = self._render([("", _ARTICLE)]).partition(_ARTICLE)[-1]
        closers = [token for token in self._tokens(after_answer) if token in self._controls]
        self.end: int = closers[0] if closers else tokenizer.eos_token_id

    def around_article(self, request: Request) -> tuple[list[int], list[int]]:
        """The tokens before the article, with the examples, and those after it."""
        turns = [(article, request.cue + headline) for article, headline in request.examples]
        asked = [
            (f"{request.instruction}\n\n{article}", answer) for article, answer in [*turns, (_ARTICLE, "")]
        ]
        before, _, after = self._render(asked).partition(_ARTICLE)
        return self._tokens(before), self._tokens(after + request.cue.rstrip())

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The tokens of pieces of an article. What looks like a control token there stays text."""
        # A line break goes first, since some tokenizers put a space before the very start of a text.
        plain = ["\n" + self._start_of_control.sub(r"\g<0> ", text) for text in texts]
        line_break, *rows = self._tokenizer(["\n", *plain], add_special_tokens=False, verbose=False).input_ids
        rows = [row[len(line_break) :] if row[: len(line_break)] == line_break else row for row in rows]
        return [[token for token in row if token not in self._controls] for row in rows]

    def count(self, text: str) -> int:
        """The number of tokens in a piece of an article."""
        return len(self.encode([text])[0])

    def _tokens(self, template: str) -> list[int]:
        return self._tokenizer.encode(template, add_special_tokens=False, verbose=False)

    def _render(self, turns: list[tuple[str, str]]) -> str:
        """From each question and its answer. With no last answer, it ends where that would start."""
        messages = []
        for question, answer in turns:
            messages.append({"role": "user", "content": question})
            if answer:
                messages.append({"role": "assistant", "content": answer})
        is_open = messages[-1]["role"] == "user"
        return self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=is_open, enable_thinking=False
        )
