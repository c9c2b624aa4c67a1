"""Errors that are shown to the user as a message, without a traceback."""

from rank_runtime.secrets import redact


class RepriseError(Exception):
    exit_code = 1

    def __init__(self, message: str) -> None:
        # Messages quote the user's input, and travel to Prefect and into the run folder.
        super().__init__(redact(message))


class BadInput(RepriseError):
    """The message gives the value, the rule that it breaks and the fix."""

    exit_code = 2


class Unverifiable(RepriseError):
    """A run cannot be played again, so there can be no other verdict."""

    exit_code = 4
