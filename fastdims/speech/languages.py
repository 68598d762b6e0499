"""Which language each window of a file is in."""

import numpy as np

_SURE = 0.9
_LONG_ENOUGH = 5.0  # seconds of speech


class LanguageVote:
    """A window is taken to be in the main language of its file, unless it is clearly in another.

    So a short or noisy window does not turn into Welsh, and a foreign interview is not translated.

    Args:
        codes: The languages to choose from.
        main: The main language, if it is known. Else it is the one that has been heard for longest.

    Example:
        >>> LanguageVote(["en", "zh"])(np.array([[0.6, 0.4], [0.0, 1.0]]), seconds=np.array([2, 25]))
        ['zh', 'zh']
    """

    def __init__(self, codes: list[str], main: str | None = None) -> None:
        self.codes, self.main = codes, main
        self._seconds = np.zeros(len(codes))

    def __call__(self, chances: np.ndarray, seconds: np.ndarray) -> list[str]:
        """Counts the next windows of the file.

        Args:
            chances: [windows, languages], Whisper's probabilities.
            seconds: [windows], how much speech each holds.

        Returns:
            A code for each window.
        """
        self._seconds += seconds @ chances
        is_clear = (chances.max(axis=1) >= _SURE) & (seconds >= _LONG_ENOUGH)
        main = self.codes.index(self.main) if self.main else self._seconds.argmax()
        chosen = np.where(is_clear, chances.argmax(axis=1), main)
        return [self.codes[index] for index in chosen]
