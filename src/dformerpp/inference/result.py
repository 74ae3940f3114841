"""What a prediction returns."""

from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dformerpp.data.labels import Classes
from dformerpp.inference import drawing
from dformerpp.ops import resized_bands


class Result:
    """One frame's labels, at the size of its colour image.

    Attributes:
        rgb: the upright colour image, uint8 (H, W, 3).
        class_numbers: (H, W) indices into `probabilities`.
    """

    def __init__(self, rgb: np.ndarray, scores: Tensor, classes: Classes, *, are_logits: bool) -> None:
        self.rgb = rgb
        bands = resized_bands(scores, (rgb.shape[0], rgb.shape[1]))
        self.class_numbers: np.ndarray = np.concatenate([band.max(-1).indices.short().cpu().numpy() for band in bands])
        self._scores, self._are_logits, self._classes = scores.cpu(), are_logits, classes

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
        height, width = self.class_numbers.shape
        probabilities, top = torch.empty(len(self._scores), height, width, dtype=torch.float32), 0
        for band in resized_bands(self._scores, (height, width)):
            probabilities[:, top : top + len(band)] = (band.softmax(-1) if self._are_logits else band).permute(2, 0, 1)
            top += len(band)
        return probabilities.numpy()

    def label_image(self) -> Image.Image:
        """The labels in the form of a dataset's label files: 8-bit, 16-bit or colours."""
        return self._classes.image(self.labels)

    def overlay(self, legend: bool = True) -> Image.Image:
        """The colour image tinted by class, with a legend below it."""
        image = drawing.tinted(self.rgb, self.class_numbers, self._classes)
        return drawing.with_legend(image, self.class_numbers, self._classes) if legend else image
