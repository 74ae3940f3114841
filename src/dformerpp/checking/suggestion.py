"""A dataset.yaml to start from, written from what the files hold."""

from dformerpp.data.checks.survey import DepthSummary, Survey
from dformerpp.data.readers.labels import format_value

MOST_LISTED_VALUES = 300
USUAL_VOID = 255


def suggest_description(survey: Survey) -> str:
    coloured = any(isinstance(value, str) for value in survey.label_values)
    pixels: dict[int | str, int] = {}
    for value, count in survey.label_values.most_common(MOST_LISTED_VALUES):
        key = _quoted_colour(value) if coloured else value
        pixels[key] = pixels.get(key, 0) + count
    ignored = [USUAL_VOID] if USUAL_VOID in pixels and len(pixels) > 2 and USUAL_VOID - 1 not in pixels else []
    total = survey.label_values.total()
    lines = [
        _depth_unit(survey.depth),
        f"ignore: {ignored}  # move values here that mean `not labelled`",
        "classes:  # put in your own names",
        *(
            f"  {key}: class {number if coloured else key}  # {100 * pixels[key] / total:.3g}% of the pixels"
            for number, key in enumerate(sorted(pixels), 1)
            if key not in ignored
        ),
    ]
    if len(survey.label_values) > MOST_LISTED_VALUES:
        lines.append("# These are only the commonest values. Were the masks saved as JPEG, or with smoothed edges?")
    return "\n".join(lines) + "\n"


def _quoted_colour(value: int | str) -> str:
    if isinstance(value, int):  # among colour masks, one that is all black or grey has been read as numbers
        value = format_value(value * 0x010101, coloured=True)
    return f'"{value}"'


def _depth_unit(depth: DepthSummary) -> str:
    if not depth.medians:
        return "depth_unit: mm  # or m, or the metres per step"
    if "metric" not in depth.kinds:
        return "depth_unit: relative  # or inverse, if near is large"
    floats = depth.stored_types.most_common(1)[0][0].startswith("float")
    unit, metres = "m" if floats else "mm", depth.typical
    if floats and metres > 100:
        unit, metres = "mm", metres / 1000
    return f"depth_unit: {unit}  # a guess, by which the typical distance is {metres:.3g} m"
