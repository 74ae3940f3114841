"""The exceptions that users are meant to see, and helpers to word them."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A file, array or setting cannot be used. The message names it, the cause and the fix."""


class Interrupted(KeyboardInterrupt):
    """Training was asked to stop, and has saved its state."""


def unknown(kind: str, name: str, known: Collection[str], most: int = 40) -> str:
    """Says that `name` is no known `kind`, with the nearest one if there is a likely typo."""
    nearest = get_close_matches(name, known, n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {listing(known, most)}."
    return f"Unknown {kind} {name!r}. {advice}"


def listing(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """Joins the first few items and counts the rest."""
    texts = [str(item) for item in items]
    if len(texts) > most:
        texts[most:] = [f"and {len(texts) - most} more"]
    return separator.join(texts)
