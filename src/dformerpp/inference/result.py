"""What a prediction returns."""

from functools import cached_property

import numpy as np
from PIL import Image

from dformerpp.data.frames import Frame
from dformerpp.data.readers.labels import Classes
from dformerpp.errors import InputError
from dformerpp.inference import drawing
from dformerpp.inference.point_cloud import Intrinsics, PointCloud, unproject
from dformerpp.inference.score_map import ScoreMap


class Result:
    """One frame's labels, at the size of its colour image.

    Attributes:
        rgb: the upright colour image, uint8 (H, W, 3).
        class_numbers: (H, W) indices into `probabilities`.
    """

    def __init__(self, frame: Frame, scores: ScoreMap, classes: Classes, intrinsics: Intrinsics | None = None) -> None:
        self.rgb = frame.rgb
        self.class_numbers: np.ndarray = scores.winners()
        self._scores, self._classes = scores, classes
        self._camera = (frame, intrinsics) if intrinsics else None

    @cached_property
    def labels(self) -> np.ndarray:
        """(H, W), in the values that the training labels used. A colour is the number 0xRRGGBB."""
        labels: np.ndarray = self._classes.values[self.class_numbers]
        return labels

    @property
    def classes(self) -> dict[int, str]:
        """Each label value and its name, in the order of `probabilities`."""
        return self._classes.names_by_value()

    @cached_property
    def probabilities(self) -> np.ndarray:
        """float32 (classes, H, W)."""
        return self._scores.probabilities()

    @cached_property
    def confidence(self) -> np.ndarray:
        """float32 (H, W): the probability of each pixel's label."""
        return self._scores.confidence()

    @cached_property
    def point_cloud(self) -> PointCloud:
        """The labelled points in metres. It needs `intrinsics` and `depth_unit` to have been given."""
        if self._camera is None:
            raise InputError("A point cloud needs the camera. Pass `intrinsics` and `depth_unit` to `predict`.")
        points, pixels = unproject(*self._camera)
        colours, labels, confidence = self.rgb.reshape(-1, 3), self.labels.ravel(), self.confidence.ravel()
        return PointCloud(points, colours[pixels], labels[pixels], confidence[pixels], self.classes)

    def label_image(self) -> Image.Image:
        """The labels in the form of a dataset's label files: 8-bit, 16-bit or colours."""
        return self._classes.image(self.labels)

    def overlay(self, legend: bool = True) -> Image.Image:
        """The colour image tinted by class, with a legend below it."""
        image = drawing.tinted(self.rgb, self.class_numbers, self._classes)
        return drawing.with_legend(image, self.class_numbers, self._classes) if legend else image
