"""Video summaries from a transcript and the concepts seen in its segments.

After Bhattacharyya et al., "Sample Efficient Multimodal Semantic Augmentation for Incremental Summarization".
"""

from fastdims.concepts.dataset import Step, Video, read_concepts, read_dataset
from fastdims.concepts.evaluation import evaluate_concepts, evaluate_summaries
from fastdims.concepts.fine_tuning import fine_tune
from fastdims.concepts.incremental import IncrementalSummary
from fastdims.concepts.model import Concept, ConceptModel
from fastdims.concepts.summarizer import ConceptSummarizer
from fastdims.concepts.training import train
from fastdims.io.segments import read_segments
from fastdims.io.transcripts import Cue, read_subtitle_stream, read_transcript
from fastdims.settings.concepts import ConceptConfig
from fastdims.video.shots import detect_shots

__all__ = [
    "Concept",
    "ConceptConfig",
    "ConceptModel",
    "ConceptSummarizer",
    "Cue",
    "IncrementalSummary",
    "Step",
    "Video",
    "detect_shots",
    "evaluate_concepts",
    "evaluate_summaries",
    "fine_tune",
    "read_concepts",
    "read_dataset",
    "read_segments",
    "read_subtitle_stream",
    "read_transcript",
    "train",
]
