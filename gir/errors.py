"""What gir raises."""

import sys
import warnings
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

NOT_KNOWN = "is not known"  # How a reason ends if better types might lift it.


class GirError(Exception):
    """A refusal: the message names the file or node at fault, and the remedy."""


class RewriteError(GirError):
    """A rule proposed something that cannot be right, such as a value of another type."""


class Note(UserWarning):
    """What the user should know, from a function that has no report to say it in."""


def warn(notes: Iterable[str]) -> None:
    """Issue the notes as warnings, from the line that called gir."""
    for note in notes:
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("gir.", "contextlib")):
            level, frame = level + 1, frame.f_back
        warnings.warn(note, Note, stacklevel=level)


class Decline(Exception):
    """Leave this alone. Views, rules, emitters and evaluators raise it, with the reason; it is not a fault."""


class Misfit(Decline):
    """The operands provably do not fit the operator, so the node fails whenever it runs."""


class Final(Decline):
    """No change further off can lift the reason, so a rule need not be tried again for one."""


class Lacking(Final):
    """The target has no way to compute a neutral operator, or none for this element type."""

    def __init__(self, name: str, dtype: object = None) -> None:
        super().__init__(f"the target has no {name}" + (f" for {dtype}" if dtype else ""))
        self.dtype = dtype


# What numpy raises when operands do not fit an operator, as in a damaged file or a branch never taken.
MISFIT = (ValueError, ArithmeticError)


def require(condition: object, reason: str) -> None:
    """Decline unless the condition holds."""
    if not condition:
        raise Decline(reason)


def require_kernel(condition: object, name: str, dtype: object) -> None:
    """In a decomposition: unless the condition holds, only the element type can have kept the target from it."""
    if not condition:
        raise Lacking(name, dtype)


def known(value: T | None, what: str) -> T:
    """Return the value, or decline because it is unknown."""
    if value is None:
        raise Decline(f"{what} {NOT_KNOWN}")
    return value


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """Return a suggestion to append to a message, or nothing if no candidate is close."""
    import difflib

    close = difflib.get_close_matches(word, list(candidates), n=3)
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
