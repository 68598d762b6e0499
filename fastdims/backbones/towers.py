"""One interface over the image-text models of transformers and of open_clip."""

import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence

from fastdims.backbones.language import Reader
from fastdims.backbones.loading import (
    load_part,
    load_tokenizer,
    load_whole,
    loading,
    optional,
    tokenized,
    without_random_weights,
)
from fastdims.errors import InputError

OPEN_CLIP_PREFIXES = ("hf-hub:", "local-dir:")
_SWAPPING = threading.Lock()  # functional_call swaps a module's tensors while it runs


class Towers(nn.Module):
    """Both encoders return their pooled, projected embedding and the tokens that it was pooled from."""

    model: Any
    reader: Reader
    text_limit: int
    """In tokens, without the start and end marks."""
    image_side: int

    def pixels(self, frames: Sequence[Tensor]) -> Tensor:
        """The model's own preprocessing: uint8 [3, H, W] frames to floating [N, 3, side, side]."""
        raise NotImplementedError

    def images(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """[N, D] and the patch grid [N, C, H, W]."""
        raise NotImplementedError

    def texts(self, texts: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """[N, D] and [N, L, C]."""
        raise NotImplementedError


class TransformersTowers(Towers):
    def __init__(self, name: str, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        transformers = optional("transformers")
        config = load_part(transformers.AutoConfig, name)
        if device.type == "cpu" and config.model_type == "siglip" and dtype.itemsize < 4:
            self.model = load_whole(transformers.AutoModel, name, torch.float32)
            _cast_around_vocabulary(self.model, dtype)
        else:
            self.model = load_whole(transformers.AutoModel, name, dtype)
        if not all(hasattr(self.model, part) for part in ("get_image_features", "get_text_features")):
            raise InputError(f"{name} is not an image-text model such as CLIP or SigLIP")
        self.tokenizer = load_tokenizer(name)
        self.processor = load_part(transformers.AutoImageProcessor, name)
        self.reader = Reader.of(name, self.tokenizer)
        if config.model_type.startswith("siglip"):
            # SigLIP 2 was trained on lower case, and its tokenizer as published leaves capitals as they are.
            cased = self.reader.tokenize
            self.reader.tokenize = lambda text: cased(text.lower())
        self.context = config.text_config.max_position_embeddings
        self.text_limit = self.context - self.tokenizer.num_special_tokens_to_add()
        self.image_side = config.vision_config.image_size

    def pixels(self, frames: Sequence[Tensor]) -> Tensor:
        options = {"return_tensors": "pt", "input_data_format": "channels_first"}
        return self.processor(images=list(frames), **options).pixel_values

    def images(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model.get_image_features(pixel_values=pixels)
        side = math.isqrt(output.last_hidden_state.shape[1])
        patches = output.last_hidden_state[:, -side * side :]  # after any class token
        return output.pooler_output, patches.mT.unflatten(2, (side, side))

    def texts(self, texts: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
        if self.model.config.model_type.startswith("siglip"):
            # It was trained on unmasked padding, and is pooled at its end.
            encoded = tokenized(self.tokenizer, [text.lower() for text in texts], self.context)
            encoded.pop("attention_mask", None)
        else:
            encoded = tokenized(self.tokenizer, texts)
        output = self.model.get_text_features(**encoded.to(device))
        return output.pooler_output, output.last_hidden_state


def _cast_around_vocabulary(model: Any, dtype: torch.dtype) -> None:
    """Leaves the token embedding mapped from its file, so that only the rows in use are ever read.

    It is over half of SigLIP 2's weights. Casting the rows as they are looked up gives the same values.
    """
    vocabulary = model.text_model.embeddings.token_embedding
    for parameter in model.parameters():
        if parameter is not vocabulary.weight:
            parameter.data = parameter.data.to(dtype)
    vocabulary.register_forward_hook(partial(_cast_output, dtype))


def _cast_output(dtype: torch.dtype, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.to(dtype)


class OpenClipTowers(Towers):
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        super().__init__()
        open_clip = optional("open_clip")
        not_clip = InputError(
            f"{name} does not have CLIP's text encoder: name its transformers version instead"
        )
        # Checked before anything is built: these would have transformers load whatever they name.
        text_config = open_clip.get_model_config(name).get("text_cfg", {})
        if text_config.get("hf_model_name") or text_config.get("hf_tokenizer_name"):
            raise not_clip
        with without_random_weights():
            model, self.transform = open_clip.create_model_from_pretrained(name)
        self.to_picture = optional("torchvision.transforms.functional").to_pil_image
        self.model = model.to(dtype, memory_format=torch.channels_last)
        self.tokenizer = open_clip.get_tokenizer(name)
        if not (isinstance(model, open_clip.CLIP) and isinstance(self.tokenizer, open_clip.SimpleTokenizer)):
            raise not_clip
        self.reader = Reader(name, self.tokenizer.encode, english_only=True)
        self.text_limit = model.context_length - 2
        size = model.visual.image_size
        self.image_side = size if isinstance(size, int) else max(size)

    def pixels(self, frames: Sequence[Tensor]) -> Tensor:
        return torch.stack([self.transform(self.to_picture(frame.cpu())) for frame in frames])

    def images(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model.visual.forward_intermediates(pixels, indices=1, normalize_intermediates=True)
        return output["image_features"], output["image_intermediates"][0]

    def texts(self, texts: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
        start, end = self.tokenizer.sot_token_id, self.tokenizer.eot_token_id
        rows = [torch.tensor([start, *self.reader.tokenize(text), end]) for text in texts]
        ids = pad_sequence(rows, batch_first=True).to(device)
        # The encoder is causal, so the padding up to its 77 positions changes nothing and is left out.
        length = ids.shape[1]
        with _SWAPPING:
            shortened = {
                "model.positional_embedding": self.model.positional_embedding[:length],
                "model.attn_mask": self.model.attn_mask[:length, :length],
            }
            output = functional_call(self, shortened, ids)
        return output["text_features"], output["text_intermediates"][0]

    def forward(self, ids: Tensor) -> dict[str, Any]:
        options = {"text_indices": 1, "normalize": False, "normalize_intermediates": True}
        return self.model.forward_intermediates(text=ids, **options)


def load_towers(name: str, dtype: torch.dtype, device: torch.device) -> Towers:
    """By open_clip if the name has one of its prefixes, and else by transformers."""
    with loading(name, "an image-text model"):
        if name.startswith(OPEN_CLIP_PREFIXES):
            return OpenClipTowers(name, dtype)
        return TransformersTowers(name, dtype, device)
