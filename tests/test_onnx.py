"""The design exports: preprocessing and model as one graph, at a size that no stage divides evenly."""

import numpy as np
import onnxruntime
import torch

from dformerpp.data.scenes import render_scene
from dformerpp.models import Preprocessor
from dformerpp.weights.sources import load_weights
from support import relative_error


class Whole(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.preprocessor = Preprocessor(weights.config.preprocessing)
        self.model = weights.create_model().freeze()

    def forward(self, rgb, depth):
        return self.model(*self.preprocessor(rgb, depth))


def raw_inputs(seed):
    scene = render_scene(seed, (106, 130))
    metres = (scene.depth / 1000).astype(np.float32)
    metres[:5, :5], metres[-1, -1] = np.nan, np.inf
    return torch.from_numpy(scene.rgb).permute(2, 0, 1)[None].contiguous(), torch.from_numpy(metres)[None, None]


@torch.no_grad()
def test_nano_with_its_preprocessing_agrees_in_onnx_runtime(run):
    whole = Whole(load_weights(run)).eval()
    graph = torch.onnx.export(whole, raw_inputs(0), dynamo=True, verbose=False).model_proto
    assert not [node.op_type for node in graph.graph.node if node.op_type.startswith("Random")]
    rgb, depth = raw_inputs(1)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    (logits,) = session.run(None, {"rgb": rgb.numpy(), "depth": depth.numpy()})
    assert relative_error(logits, whole(rgb, depth)) < 1e-5
