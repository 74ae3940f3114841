"""The exceptions that users are meant to see, and helpers to word them."""

import re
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


def printable(text: object) -> str:
    """Users' text for a terminal, which would obey its control characters. They are spelt out, but for line ends."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]",
        lambda found: found[0].encode("unicode_escape").decode(),
        str(text),
    )


def root_cause(error: BaseException) -> str:
    """What first went wrong, in its own words. Libraries wrap it in advice that may not apply."""
    while cause := error.__cause__:
        error = cause
    first_line = str(error).strip().partition("\n")[0]
    without_passwords = re.sub(r"(?<=//)[^/\s]*@", "", first_line)
    return f"{type(error).__name__}: {without_passwords}".rstrip(" .:")
