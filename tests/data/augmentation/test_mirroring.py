import pytest

from dformerpp.data.augmentation.mirroring import mirrored_numbers, one_sided


@pytest.mark.parametrize(
    ("names", "mirrored", "unpaired"),
    [
        (["background", "left_hand", "right_hand"], (0, 2, 1), []),
        (["RightArm", "leftarm", "upright", "Left Leg"], (1, 0, 2, 3), ["Left Leg"]),
        (["eye-l", "eye-r", "L", "R", "\u5de6\u624b", "\u53f3\u624b"], (1, 0, 2, 3, 5, 4), []),
        (["wall", "copyright", "leftovers"], None, []),
    ],
)
def test_classes_of_one_side_are_known_by_name(names, mirrored, unpaired):
    assert (mirrored_numbers(names), one_sided(names)) == (mirrored, unpaired)
