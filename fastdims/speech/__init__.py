"""What is said in a video: its own subtitles, or else its speech as Whisper hears it."""

from fastdims.speech.transcriber import Transcriber, Transcript

__all__ = ["Transcriber", "Transcript"]
