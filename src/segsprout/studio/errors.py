"""The studio's exceptions, and the formatting of errors for the page."""

import logging
import re

from segsprout.core.errors import SegsproutError

_CONTROL_PHRASES = {
    r"Choose another --to\b[^.]*": "Correct that, and press Export again",
    r"Name the image directory with --images": "Restore it, or press Export again",
    r", or name the directory of the original images with --images": "",
    r": give them with --masks": "",
    r"(?<= )--format\b": "export format",
    r"(Run the same command again|Repeat the run)\b": "Press Run on all",
    r"(run the same command again|repeat the run)\b": "press Run on all",
}
"""Replacements for the command line's instructions that the page has controls for, by regular expression."""
_FLAG_PATTERN = re.compile(r"(?<= )--[a-z][a-z-]+")


class InvalidRequestError(SegsproutError):
    """A request is invalid, so retrying it cannot succeed. The page shows such a queued edit as failed."""


class ConflictError(SegsproutError):
    """A change is based on annotations or classes that another tab or program has since modified."""


def replace_control_phrases(message: str) -> str:
    """Rewrite the instructions for the command line in a job's message, so that they name the page's controls."""
    for pattern, replacement in _CONTROL_PHRASES.items():
        message = re.sub(pattern, replacement, message)
    return message


def adapt_message(message: str) -> str:
    """Like `replace_control_phrases`, but also say where any remaining flag is given."""
    message = replace_control_phrases(message)
    if flag := _FLAG_PATTERN.search(message):
        return f"{message} Options such as {flag[0]} are given when the studio is started."
    return message


def format_error(error: Exception) -> str:
    """Return a one-line message for the page."""
    if isinstance(error, SegsproutError):
        return adapt_message(str(error))
    if isinstance(error, OSError):
        return f"{error.filename or 'A file'} cannot be accessed: {error.strerror or error}."
    return f"Internal error in segsprout ({type(error).__name__}). The terminal has the details. Your labels are saved."


def log_internal_error(error: Exception) -> None:
    """Log the traceback of `error`, unless it is an input or file system error, which the user can correct."""
    if not isinstance(error, SegsproutError | OSError):
        logging.getLogger("segsprout").error("Internal error in the studio.", exc_info=error)
