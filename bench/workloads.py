"""Generated batches at the sizes that the benchmarks and the tests use."""

from dataclasses import dataclass, field

import torch

from bench.baseline.model import TextbookDIMS
from bench.baseline.strong import StrongDIMS
from fastdims.model.batch import Batch
from fastdims.model.config import EOS, PAD, DIMSConfig
from fastdims.model.dims import DIMS
from fastdims.settings import OptimizerSettings, Settings


@dataclass(frozen=True)
class Workload:
    rows: int = 16
    source: int = 100
    target: int = 30
    frames: int = 10
    config: DIMSConfig = field(default_factory=DIMSConfig.paper)
    mean_source: int = 97
    preset: str = "paper"

    def batch(self, seed: int = 0) -> Batch:
        """Lengths follow the VMSMO corpus: summaries of 11.2 words in 30, articles of 97 cut at 100."""
        random = torch.Generator().manual_seed(seed)
        vocabulary = self.config.vocab_size

        def uniform(*shape: int) -> torch.Tensor:
            return torch.rand(shape, generator=random)

        def lengths(mean: float, longest: int) -> torch.Tensor:
            spread = 0.4 * torch.randn(self.rows, generator=random)
            return (mean * (spread - 0.08).exp()).round().long().clamp(1, longest)

        def zipf_words(width: int) -> torch.Tensor:
            return ((vocabulary - EOS) ** uniform(self.rows, width)).long().clamp(
                max=vocabulary - EOS - 1
            ) + EOS

        source_length, words = (
            lengths(min(self.mean_source, 0.97 * self.source), self.source),
            lengths(11.2 / 30 * self.target, self.target),
        )
        unknown = uniform(self.rows, int(source_length.max())) < 0.05
        source = zipf_words(unknown.shape[1]).where(~unknown, vocabulary + unknown.cumsum(1) - 1)
        source[torch.arange(source.shape[1]) >= source_length[:, None]] = PAD

        width = int(words.max()) + 1
        copied = source.gather(1, (uniform(self.rows, width) * source_length[:, None]).long())
        target = copied.where(uniform(self.rows, width) < 0.7, zipf_words(width))
        target[torch.arange(width) > words[:, None]] = PAD
        target.scatter_(1, words[:, None], EOS)

        features = uniform(self.rows, self.frames, self.config.frame_feature_size) ** 4
        cover = (uniform(self.rows) * self.frames).long()
        return Batch(source, source_length, target, features, torch.full_like(cover, self.frames), cover)


CONTENDERS = ["fastdims", "eager", "compiled"]
"""`eager` is the strong baseline, and `compiled` the same under torch.compile and, on a GPU, as a graph."""
OP_CONTENDERS = [*CONTENDERS, "graphed"]
WORKLOADS = {
    "paper": Workload(),
    "batch256": Workload(rows=256),
    "long": Workload(source=400, mean_source=388, target=100, config=DIMSConfig.paper(hidden_size=256)),
}


def of_preset(name: str, rows: int) -> Workload:
    settings = Settings.preset(name)
    return Workload(rows, source=settings.text.source_length, config=settings.model, preset=name)


def optimizer_of(workload: Workload) -> OptimizerSettings:
    training = Settings.preset(workload.preset).training
    return OptimizerSettings(training.optimizer, training.learning_rate, weight_decay=training.weight_decay)


def twins(config: DIMSConfig, device: torch.device, contender: str = "eager") -> tuple[DIMS, TextbookDIMS]:
    """DIMS and a baseline with the same weights: the strong one, unless the textbook one contends."""
    model = DIMS(config)
    baseline = TextbookDIMS(config, packed=False) if contender == "textbook" else StrongDIMS(config)
    baseline.load_state_dict(model.state_dict())
    return model, baseline.to(device)


def filled(words: list[str], size: int) -> list[str]:
    """A vocabulary of just that size."""
    return [*words, *(f"word{number}" for number in range(size))][:size]
