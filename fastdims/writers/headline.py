"""Headlines from a small instruction model, which writes only with the article's own tokens."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

import torch

from fastdims.backbones.language import foreign_language
from fastdims.backbones.loading import load_tokenizer, load_whole, loaded_once, loading
from fastdims.inference.parts import Options
from fastdims.inference.story import Story
from fastdims.io.keys import model_state
from fastdims.runtime.device import fastest_dtype, pick_device
from fastdims.settings import DEFAULT_HEADLINE_MODEL, Decoding
from fastdims.writers.writer import Draft, Writer, refuse_other_settings

LANGUAGES = frozenset({"ar", "cs", "de", "en", "es", "fr", "it", "ja", "ko", "nl", "pt", "zh"})
"""Those that the default model's card lists."""


class HeadlineWriter(Writer):
    """Writes with a causal instruction model of transformers. It loads on first use."""

    uses = frozenset({"summarizer"})
    window = 8

    def __init__(
        self,
        name: str = DEFAULT_HEADLINE_MODEL,
        device: torch.device | str | None = None,
        decoding: Decoding | None = None,
        headline: bool = True,
    ) -> None:
        self.name, self.device, self.decoding = name, pick_device(device), decoding or Decoding()
        self.headline = headline
        with loading(name, "an instruction model"):
            self.tokenizer = load_tokenizer(name)

    @classmethod
    def load(cls, options: Options) -> Self:
        refuse_other_settings(options.search, asdict(Decoding()), "headline")
        decoding = Decoding().change(options.search)
        return cls(options.summarizer or DEFAULT_HEADLINE_MODEL, options.device, decoding)

    @property
    def identity(self) -> object:
        return self.name, model_state(self.name), asdict(self.decoding), self.headline

    @loaded_once
    def model(self) -> Any:
        with loading(self.name, "an instruction model") as transformers:
            model = load_whole(transformers.AutoModelForCausalLM, self.name, fastest_dtype(self.device))
        return model.to(self.device).eval()

    def write(self, stories: Sequence[Story]) -> list[Draft]:
        return [Draft(self._headline(f"{story.seen} {story.text}".strip()[:800])) for story in stories]

    def _headline(self, text: str) -> str:
        request = [{"role": "user", "content": f"Write a headline for this article.\n\n{text}"}]
        prompt = self.tokenizer.apply_chat_template(request, tokenize=False, add_generation_prompt=True)
        prompt += "标题：" if foreign_language(text) == "zh" else "Headline:"
        inputs = self.tokenizer(prompt, return_tensors="pt").to(self.device)
        allowed = [*self.tokenizer.encode(f" {text}"), self.tokenizer.eos_token_id]
        [row] = self.model.generate(
            **inputs,
            max_new_tokens=self.decoding.max_length or 30,
            prefix_allowed_tokens_fn=lambda *_: allowed,
        )
        answer = self.tokenizer.decode(row[inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return answer.strip().partition("\n")[0]
