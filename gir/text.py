"""Users' names, as messages show them."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Users' text with anything that a terminal would act on written as an escape."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listed(names: Sequence[str], most: int = 5, quote: bool = True) -> str:
    """The first few, and how many more there are."""
    shown = ", ".join(map(repr if quote else str, names[:most]))
    return f"{shown} and {len(names) - most} more" if names[most:] else shown


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
