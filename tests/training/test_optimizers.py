import copy

import pytest
import torch
from torch import nn

from dformerpp.training import optimizers
from dformerpp.training.settings.fields import Settings
from support import relative_error


@pytest.mark.parametrize("bf16", [False, True])
def test_muon_steps_as_pytorchs_does_and_the_rest_as_adamw(bf16, monkeypatch):
    monkeypatch.setattr(optimizers, "has_bf16", lambda _: bf16)
    torch.manual_seed(0)
    ours = nn.ModuleDict({"wide": nn.Linear(48, 16), "tall": nn.Linear(16, 40), "classifier": nn.Linear(40, 20)})
    first, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    optimizer = optimizers.create_optimizer(ours, Settings(optimizer="muon", weight_decay=2))
    references = [
        torch.optim.Muon([theirs.wide.weight, theirs.tall.weight], weight_decay=2, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs.classifier.weight], weight_decay=2),
        torch.optim.AdamW([layer.bias for layer in theirs.values()], weight_decay=0),
    ]
    for _ in range(3):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for each in optimizer, *references:
            each.step()
    for one, other, start in zip(ours.parameters(), theirs.parameters(), first.parameters(), strict=True):
        assert relative_error(one - start, other - start) < 0.03  # PyTorch's works in bf16
