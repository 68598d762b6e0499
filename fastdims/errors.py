"""The error that a user can act on."""


class InputError(ValueError):
    """A file, row or setting cannot be used. The message is one line and names it.

    Example:
        >>> try:
        ...     result = summarizer(article, "video.mp4")
        ... except InputError as error:
        ...     print(error)
    """


def one_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]
