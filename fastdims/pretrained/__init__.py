"""Pretrained models by name, and what they give with no training. Import from the modules."""

DEFAULT_IMAGE_TEXT_MODEL = "google/siglip-base-patch16-224"
DEFAULT_SUMMARIZER = "facebook/bart-large-cnn"
