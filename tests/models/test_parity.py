"""Our models against stored outputs of the authors', through the importer and the public interface."""

from pathlib import Path

import numpy as np
import pytest
import torch

import dformerpp
from dformerpp.data.frames import read_frame
from dformerpp.evaluation.protocols import PROTOCOLS
from dformerpp.weights.sources import load_weights
from parity import seeded
from support import relative_error

TOLERANCE = 1e-5
PARAMETERS = {
    "dformerpp-tiny": 17_281_804,
    "dformerpp-small": 37_205_054,
    "dformerpp-base": 65_840_213,
    "dformer-tiny": 6_003_912,
    "dformer-small": 18_747_144,
    "dformer-base": 29_524_840,
    "dformer-large": 39_030_392,
}


@pytest.mark.parametrize("name", PARAMETERS)
@torch.no_grad()
def test_matches_every_stored_array(name, tmp_path):
    torch.save({"model": seeded.state_dict(name)}, tmp_path / "authors.pth")
    weights = load_weights(tmp_path / "authors.pth")
    model, segmenter = weights.create_model().eval(), dformerpp.Segmenter(weights, "cpu", "fp32")
    assert sum(parameter.numel() for parameter in model.parameters()) == PARAMETERS[name]

    arrays = dict(np.load(Path(seeded.__file__).with_name(f"{name}.npz")))
    assert len(arrays) == {"dformerpp-tiny": 8, "dformer-tiny": 7}.get(name, 6)
    for key, expected in arrays.items():
        kind, size, *step = key.split("_")
        frame = seeded.frame(*map(int, size.split("x")))
        sampled = (slice(None), *[slice(None, None, int(step[0].removeprefix("step")) if step else 1)] * 2)
        if kind == "logits":
            ours = model(*seeded.authors_inputs(*frame))[0][sampled]
            probabilities = segmenter.predict(*frame).probabilities[sampled]
            assert relative_error(probabilities, torch.from_numpy(expected).softmax(0)) < TOLERANCE, key
        elif kind == "multiscale":
            ours = segmenter.segment(read_frame(*frame), PROTOCOLS["paper"].passes).probabilities[sampled]
        else:
            ours = model.encoder(*seeded.authors_inputs(*frame))[int(kind[-1]) - 1][0].permute(2, 0, 1)
        assert relative_error(ours, expected) < TOLERANCE, key


def test_the_deepest_model_stays_within_two_per_cent_in_bf16(tmp_path):
    torch.save({"model": seeded.state_dict("dformerpp-base")}, tmp_path / "authors.pth")
    expected = np.load(Path(seeded.__file__).with_name("dformerpp-base.npz"))["logits_64x96_step8"]
    found = dformerpp.Segmenter(tmp_path / "authors.pth", "cpu", "bf16").predict(*seeded.frame(64, 96)).probabilities
    assert TOLERANCE < relative_error(found[:, ::8, ::8], torch.from_numpy(expected).softmax(0)) < 0.02
