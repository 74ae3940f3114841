"""Fonts for users' text, in whatever alphabet it is."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from dformerpp.errors import printable


def legible(text: str) -> tuple[str, Path]:
    """`text` on one line, and a font that has all its characters. Where no font has, those become their code points."""
    text = printable(" ".join(text.split()))
    if text.isascii():
        return text, _usual_font()
    if font := _font_with(frozenset(text)):
        return text, font
    return "".join(
        each if _has(_usual_font(), frozenset(each)) else f"[U+{ord(each):04X}]" for each in text
    ), _usual_font()


@cache
def _usual_font() -> Path:
    # Matplotlib's font has far more alphabets than Pillow's. Importing Matplotlib to ask for it is slow.
    spec = find_spec("matplotlib")
    assert spec is not None
    return Path(str(spec.origin)).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"


@cache
def _font_with(characters: frozenset[str]) -> Path | None:
    if _has(_usual_font(), characters):
        return _usual_font()
    return next((font for font in _system_fonts() if _has(font, characters)), None)


@cache
def _system_fonts() -> list[Path]:
    from matplotlib import font_manager

    # LastResort has a placeholder for every character.
    return [Path(file) for file in sorted(font_manager.findSystemFonts()) if "lastresort" not in file.lower()]


@cache
def _has(font: Path, characters: frozenset[str]) -> bool:
    from matplotlib.ft2font import FT2Font

    try:
        face = FT2Font(str(font))
    except (OSError, RuntimeError):  # one of bitmaps, such as emoji
        return False
    return face.scalable and all(face.get_char_index(ord(each)) for each in characters)
