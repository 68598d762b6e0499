"""Silero's voice activity model, run on many frames at once."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from fastdims.errors import InputError

FRAME = 512
"""The samples that one probability stands for: 32 ms."""

_CONTEXT = 64  # samples of the previous frame that the model also reads
_HOP = 128
_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}


class VoiceDetector:
    """Tells speech from other sound in one stream of 16 kHz samples. It remembers what it has heard.

    Example:
        >>> VoiceDetector()(np.zeros((3, FRAME), np.float32)) > 0.5
        array([False, False, False])
    """

    def __init__(self) -> None:
        self._weights, self._lstm = _network()
        self._context = torch.zeros(1, _CONTEXT, dtype=torch.float32, device="cpu")
        self._state: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Listens to the next frames.

        Args:
            frames: [frames, FRAME], float32.

        Returns:
            [frames], the probability that each is speech.
        """
        weights, samples = self._weights, torch.from_numpy(frames)
        contexts = torch.cat([self._context, samples[:, -_CONTEXT:]])
        self._context = contexts[-1:]
        padded = F.pad(torch.cat([contexts[:-1], samples], dim=1), (0, _CONTEXT), mode="reflect")
        basis = weights["stft_conv.weight"].squeeze(1)
        real, imaginary = F.linear(padded.unfold(1, basis.shape[1], _HOP), basis).chunk(2, dim=-1)
        features = torch.hypot(real, imaginary).mT
        for name, stride in _STRIDES.items():
            features = F.conv1d(
                features, weights[f"{name}.weight"], weights[f"{name}.bias"], stride, 1
            ).relu()
        hidden, self._state = self._lstm(features.squeeze(-1), self._state)
        logits = hidden.relu() @ weights["final_conv.weight"].flatten() + weights["final_conv.bias"]
        return logits.sigmoid().numpy()


@cache
def _network() -> tuple[dict[str, Tensor], nn.LSTM]:
    # Importing silero_vad would set torch to one thread for the whole process.
    package = find_spec("silero_vad")
    if package is None or package.origin is None:
        raise InputError("this needs silero_vad: install fastdims with its [concepts] extra")
    weights = load_file(Path(package.origin).parent / "data" / "silero_vad_16k.safetensors")
    cell = {
        f"{name.removeprefix('lstm_cell.')}_l0": weight
        for name, weight in weights.items()
        if name.startswith("lstm_cell.")
    }
    lstm = nn.LSTM(cell["weight_ih_l0"].shape[1], cell["weight_hh_l0"].shape[1], device="meta")
    lstm.load_state_dict(cell, assign=True)
    return weights, lstm.eval()
