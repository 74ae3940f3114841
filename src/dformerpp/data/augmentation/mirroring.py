"""Classes that are each other's mirror image, such as left_hand and right_hand."""

import re
from collections.abc import Sequence

_PAIRS = (
    ("left", "right"),
    ("l", "r"),
    ("links", "rechts"),
    ("linke", "rechte"),
    ("linker", "rechter"),
    ("linkes", "rechtes"),
    ("gauche", "droite"),
    ("izquierda", "derecha"),
    ("izquierdo", "derecho"),
    ("\u5de6", "\u53f3"),
)
_OPPOSITES = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}


def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    spaced = re.sub(r"^(left(?!over)|right)|[\u5de6\u53f3]|\d+", r" \g<0> ", spaced.casefold())
    return tuple(re.findall(r"[^\W_]+", spaced))


def mirrored_numbers(names: Sequence[str]) -> tuple[int, ...] | None:
    """For each class number, the one that it has in a mirrored frame. None where no class changes."""
    words = [_words(name) for name in names]
    numbers = {each: number for number, each in enumerate(words)}
    mirrored = list(range(len(names)))
    for each, number in numbers.items():
        if each not in (("l",), ("r",)):  # alone, those two are letters
            mirrored[number] = numbers.get(tuple(_OPPOSITES.get(word, word) for word in each), number)
    return None if mirrored == list(range(len(names))) else tuple(mirrored)


def one_sided(names: Sequence[str]) -> list[str]:
    """The classes of one side whose other side is no class. A mirrored frame has no right label for them."""
    mirrored = mirrored_numbers(names) or range(len(names))
    return [
        name
        for number, name in enumerate(names)
        if mirrored[number] == number and any(word in _OPPOSITES.keys() - {"l", "r"} for word in _words(name))
    ]
