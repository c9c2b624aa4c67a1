"""Errors that are shown to the user as a message, without a traceback."""

from rank_runtime.secrets import redact


class RepriseError(Exception):
    """The base class of these errors. The command line prints the message and exits with `exit_code`."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        # Messages quote the user's input, and travel to Prefect and into the run folder.
        super().__init__(redact(message))


class BadInput(RepriseError):
    """The user's input is refused. The message gives the value, the rule that it breaks and the fix."""

    exit_code = 2


class Unverifiable(RepriseError):
    """A run cannot be rerun, so the only possible verdict is "unverifiable"."""

    exit_code = 4
