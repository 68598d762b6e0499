"""The names of the files in a model's folder."""

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
VOCABULARY = "vocabulary.json"
BACKBONE = "backbone.safetensors"
SUMMARIZER_FOLDER = "summarizer"
"""A concept model's fine-tuned summariser, as transformers saves it."""

RUN = "training.json"
LAST_CHECKPOINT = "checkpoints/last.safetensors"
LOGS = "logs"

FILES = {
    "dims": (CONFIG, WEIGHTS, VOCABULARY, BACKBONE),
    "concepts": (CONFIG, WEIGHTS, f"{SUMMARIZER_FOLDER}/*"),
}
"""All that each kind of model needs to predict."""


def epoch_file(epoch: int) -> str:
    """The name of the weights that are kept of an epoch, counted from 1."""
    return f"checkpoints/epoch-{epoch:03}.safetensors"
