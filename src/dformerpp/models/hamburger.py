"""The Hamburger head: global context from a non-negative matrix factorisation of the features."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dformerpp.models.layers import Linear, as_image, as_tokens, sum_at_finest, without_autocast
from dformerpp.ops import linear, product

TRAINING_STEPS = 6
TEST_STEPS = 7


def _pointwise(inputs: int, outputs: int, *, bias: bool) -> Linear:
    return Linear(inputs, outputs, bias=bias, std=math.sqrt(2 / inputs))


def _batch_norm(width: int) -> nn.Module:
    return nn.BatchNorm2d(width, eps=1e-3)


def factorise(features: Tensor, bases: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Multiplicative updates towards features = codes @ bases, for (batch, tokens, width) features."""

    def refine(codes: Tensor, match: Tensor) -> Tensor:
        return codes * match / (product(codes, bases @ bases.mT) + 1e-6)

    match = product(features, bases.mT)
    codes = match.softmax(-1)
    for _ in range(steps):
        codes = refine(codes, match)
        by_basis = codes.mT.contiguous()
        bases = bases * product(by_basis, features) / (product(by_basis, codes) @ bases + 1e-6)
        match = product(features, bases.mT)
    return refine(codes, match), bases


class HamburgerHead(nn.Module):
    """Maps channels-last features, finest first, to (batch, classes, rows, columns) logits at the finest size."""

    def __init__(self, input_widths: Sequence[int], width: int, rank: int, num_classes: int) -> None:
        super().__init__()
        self.input_widths = list(input_widths)
        self.squeeze = _pointwise(sum(input_widths), width, bias=False)
        self.squeeze_norm = _batch_norm(width)
        self.context_in = _pointwise(width, width, bias=True)
        self.context_out = _pointwise(width, width, bias=False)
        self.context_norm = _batch_norm(width)
        self.align = _pointwise(width, width, bias=False)
        self.align_norm = _batch_norm(width)
        self.dropout = nn.Dropout2d(0.1)
        self.classifier = _pointwise(width, num_classes, bias=True)
        # Fixed test-time bases make results repeat. NumPy keeps RandomState's stream the same in every release.
        drawn = np.random.RandomState(0).random_sample((width, rank))
        bases = np.ascontiguousarray((drawn / np.linalg.norm(drawn, axis=0)).T, np.float32)
        self.bases: Tensor
        self.register_buffer("bases", torch.from_numpy(bases), persistent=False)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        image = F.relu_(self.squeeze_norm(self._squeeze(features)))
        image = F.relu_(self.context_norm(self._context(as_tokens(image))).add_(image))
        image = F.relu_(self.align_norm(as_image(self.align(as_tokens(image)))))
        return as_image(self.classifier(as_tokens(self.dropout(image))))

    def _squeeze(self, features: Sequence[Tensor]) -> Tensor:
        # A pointwise layer commutes with resizing, so each stage is projected at its own size.
        weights = self.squeeze.weight.split(self.input_widths, 1)
        return sum_at_finest([as_image(linear(*pair)) for pair in zip(features, weights, strict=True)])

    def _context(self, tokens: Tensor) -> Tensor:
        features = F.relu(self.context_in(tokens)).flatten(1, 2)
        if self.training or features.dtype != torch.bfloat16:  # the updates would overflow in fp16
            features = features.to(self.bases.dtype)
        bases = self.bases.to(features.dtype).expand(features.shape[0], -1, -1)
        if self.training:
            bases = F.normalize(torch.rand(bases.shape, dtype=bases.dtype, device=bases.device), dim=-1)
        with without_autocast(tokens):
            codes, bases = factorise(features, bases, TRAINING_STEPS if self.training else TEST_STEPS)
            # Projecting the few bases is cheaper than projecting their product with the codes.
            context = product(codes, F.linear(bases, self.context_out.weight.to(bases.dtype)))
        return as_image(context.reshape(tokens.shape).to(tokens.dtype))
