"""The error that a user can act on."""


class InputError(ValueError):
    """A file, row or setting cannot be used. The message is one line and names it."""
