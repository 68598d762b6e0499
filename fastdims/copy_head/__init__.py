"""A pointer-generator on the encoder-decoder models of transformers."""

from fastdims.copy_head.attach import has_copy_head, model_class, with_copy_head

__all__ = ["has_copy_head", "model_class", "with_copy_head"]
