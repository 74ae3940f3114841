"""The optimisers and their schedule."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dformerpp.devices import has_bf16
from dformerpp.training.settings.fields import Settings

MUON_MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_POLYNOMIAL = 5, (3.4445, -4.7750, 2.0315)
# The root mean square of a typical Adam step. Scaled to it, Muon can share Adam's learning rate.
ADAM_STEP_SIZE = 0.2
SMALLEST_MATRIX_SIDE = 16


def learning_rate(settings: Settings, step: int) -> float:
    """For the update numbered `step` from zero. As in the authors' code, the decay counts from step zero."""
    assert settings.lr is not None
    assert settings.steps is not None
    warmup = round(settings.warmup * settings.steps)
    if step < warmup:
        return settings.lr * (step + 1) / warmup
    if settings.schedule == "cosine":
        return settings.lr * (1 + math.cos(math.pi * step / settings.steps)) / 2
    return settings.lr * math.pow(1 - step / settings.steps, settings.decay_power)


def create_optimizer(model: nn.Module, settings: Settings) -> torch.optim.AdamW:
    """Holds every parameter that is not frozen. Only the weights of linear layers and convolutions decay."""
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_weight = name.endswith(".weight") and parameter.ndim > 1
            share = settings.encoder_lr if name.startswith("encoder.") else 1.0
            # An encoder that is tuned gently stays with the optimiser that pretrained it.
            muon = settings.optimizer == "muon" and is_weight and share == 1 and _is_hidden_matrix(name, parameter)
            decay = settings.weight_decay if is_weight else 0.0
            members[decay, share, muon].append(parameter)
    groups = [
        {"params": group, "weight_decay": decay, "lr_share": share, "muon": muon}
        for (decay, share, muon), group in members.items()
    ]
    # Fabric cannot clip the scaled gradients of fp16 under a fused optimiser.
    return MuonAdamW(groups, fused=None if settings.precision == "fp16" else True)


def _is_hidden_matrix(name: str, weight: Tensor) -> bool:
    return min(weight.flatten(1).shape) >= SMALLEST_MATRIX_SIDE and "classifier" not in name


class MuonAdamW(torch.optim.AdamW):
    """AdamW, but for the groups marked `muon`, which step along their orthogonalised momentum.

    That moves a matrix as far in the directions that rare classes need as in the common ones, so short runs learn
    them too. PyTorch's own Muon would be a second optimiser, and works in bf16 even where that is emulated.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if group["muon"] and parameter.grad is not None:
                    self._muon_step(parameter, parameter.grad, group["lr"], group["weight_decay"])
                    parameter.grad = None  # so that AdamW skips it
        return super().step(closure)

    def _muon_step(self, parameter: Tensor, grad: Tensor, lr: float, weight_decay: float) -> None:
        state = self.state[parameter]
        if not state:
            state.update(momentum=torch.zeros_like(grad), step=torch.zeros(()))  # AdamW's loader wants a step
        momentum = state["momentum"].lerp_(grad, 1 - MUON_MOMENTUM)
        direction = _orthogonalised(grad.lerp(momentum, MUON_MOMENTUM).flatten(1))
        size = ADAM_STEP_SIZE * math.sqrt(max(direction.shape))
        parameter.mul_(1 - lr * weight_decay).sub_(direction.reshape(parameter.shape), alpha=lr * size)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """`matrix` with every singular value brought near one."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    first, third, fifth = NEWTON_SCHULZ_POLYNOMIAL
    matrix = (matrix / matrix.norm().clamp_min(1e-7)).to(torch.bfloat16 if has_bf16(matrix.device) else matrix.dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), matrix, beta=first)
    return matrix


def freeze(parts: Iterable[nn.Module]) -> None:
    """BatchNorm's statistics are no parameters, and would go on moving."""
    for part in parts:
        part.requires_grad_(False)
        for module in part.modules():
            if getattr(module, "track_running_stats", False):
                module.eval()
