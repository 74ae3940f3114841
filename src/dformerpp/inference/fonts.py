"""Fonts for users' text, in whatever alphabet it is."""

import os
from functools import cache
from pathlib import Path

from PIL import ImageFont

from dformerpp.errors import printable

# It has far more alphabets than Pillow's own.
USUAL_FONT = Path(__file__).with_name("font") / "DejaVuSans.ttf"
SYSTEM_FOLDERS = (
    "/usr/share/fonts",
    "/usr/local/share/fonts",
    "~/.local/share/fonts",
    "~/.fonts",
    "/System/Library/Fonts",
    "/Library/Fonts",
    "~/Library/Fonts",
    "%WINDIR%/Fonts",
    "%LOCALAPPDATA%/Microsoft/Windows/Fonts",
)
NO_CHARACTER = "\U0010ffff"
PROBE_PIXELS = 24


def legible(text: str) -> tuple[str, Path]:
    """`text` on one line, and a font that has all its characters. Where no font has, those become their code points."""
    text = printable(" ".join(text.split()))
    if text.isascii():
        return text, USUAL_FONT
    if font := _font_with(frozenset(text)):
        return text, font
    spelt_out = (each if _has(USUAL_FONT, frozenset(each)) else f"[U+{ord(each):04X}]" for each in text)
    return "".join(spelt_out), USUAL_FONT


@cache
def _font_with(characters: frozenset[str]) -> Path | None:
    if _has(USUAL_FONT, characters):
        return USUAL_FONT
    return next((font for font in _system_fonts() if _has(font, characters)), None)


@cache
def _system_fonts() -> list[Path]:
    # Path.expanduser would raise for a user without a home, as in many containers.
    folders = (Path(os.path.expanduser(os.path.expandvars(folder))) for folder in SYSTEM_FOLDERS)  # noqa: PTH111
    files = (
        file for folder in folders for file in folder.rglob("*") if file.suffix.lower() in (".ttf", ".otf", ".ttc")
    )
    # LastResort has a placeholder for every character.
    return sorted(file for file in files if "lastresort" not in file.name.lower())


@cache
def _has(file: Path, characters: frozenset[str]) -> bool:
    """A font draws every character that it lacks alike."""
    try:
        font = ImageFont.truetype(file, PROBE_PIXELS, layout_engine=ImageFont.Layout.BASIC)
        missing = bytes(font.getmask(NO_CHARACTER))
        return all(each == " " or bytes(font.getmask(each)) != missing for each in characters)
    except OSError:  # a font of bitmaps, such as emoji
        return False
