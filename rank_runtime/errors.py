"""Errors that are shown to the user as a message, without a traceback."""


class RepriseError(Exception):
    exit_code = 1


class BadInput(RepriseError):
    """The message gives the value, the rule that it breaks and the fix."""

    exit_code = 2
