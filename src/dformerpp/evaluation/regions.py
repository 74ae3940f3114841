"""Counting things and not pixels: the connected regions of each class that were found, missed or invented."""

import cv2
import numpy as np

from dformerpp.data.readers.labels import IGNORED

SMALLEST_REGION = 16
"""In scored pixels. Smaller ones are specks, in the labels as in a prediction."""
FOUND_SHARE = 0.5
REGION_COUNTS = ("found", "missed", "false")


def count_regions(truth: np.ndarray, predicted: np.ndarray, confusion: np.ndarray) -> np.ndarray:
    """(classes, 3): each class's `REGION_COUNTS` in one frame, whose `confusion` matrix tells which classes occur.

    A labelled region is found if at least half of it is predicted right. A predicted region is false if none of it is.
    """
    counts = np.zeros((len(confusion), len(REGION_COUNTS)), np.int64)
    is_scored, is_right = truth != IGNORED, truth == predicted
    for number in np.flatnonzero(confusion.sum(1) >= SMALLEST_REGION):
        is_found = _right_shares(truth == number, is_scored, is_right) >= FOUND_SHARE
        counts[number, :2] = np.count_nonzero(is_found), np.count_nonzero(~is_found)
    for number in np.flatnonzero(confusion.sum(0) >= SMALLEST_REGION):
        counts[number, 2] = np.count_nonzero(_right_shares(predicted == number, is_scored, is_right) == 0)
    return counts


def _right_shares(mask: np.ndarray, is_scored: np.ndarray, is_right: np.ndarray) -> np.ndarray:
    """For each region of `mask` that is no speck, the share of its scored pixels that are right."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    box = np.s_[top : top + height, left : left + width]
    count, regions = cv2.connectedComponents(mask[box].view(np.uint8), connectivity=8)
    sizes = np.bincount(regions[mask[box] & is_scored[box]], minlength=count)
    right = np.bincount(regions[mask[box] & is_right[box]], minlength=count)
    is_large = sizes >= SMALLEST_REGION
    shares: np.ndarray = right[is_large] / sizes[is_large]
    return shares
