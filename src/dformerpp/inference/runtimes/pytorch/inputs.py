"""A frame as a model's input."""

import torch
from torch import Tensor

from dformerpp.data.frames import Frame, check_modality
from dformerpp.models.preprocessing import Preprocessor


def encode_frame(frame: Frame, preprocessor: Preprocessor) -> Tensor:
    """(1, 4, H, W) on the preprocessor's device: three colours, then depth."""
    check_modality(frame.depth.kind == "raw", preprocessor.settings.raw, frame.name)
    device = preprocessor.mean.device
    rgb = torch.from_numpy(frame.rgb).to(device).permute(2, 0, 1)[None]
    depth = torch.from_numpy(frame.depth.resized(frame.size).values).to(device)[None, None]
    return torch.cat(preprocessor(rgb, depth, frame.depth.kind), 1)
