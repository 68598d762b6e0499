"""From an article and its video to a summary and a cover: inputs, a writer and a chooser, then a result."""

from fastdims.summarizer.pipeline import Summarizer
from fastdims.summarizer.result import Result

__all__ = ["Result", "Summarizer"]
