"""The training loop, for any objective, device and number of processes."""

import copy
import math
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from lightning_fabric import Fabric
from lightning_fabric.loggers import TensorBoardLogger
from torch import Tensor, nn

from dformerpp.console import log, progress
from dformerpp.devices import TRAINING_MEGABYTES, keep_freed_memory, seed_random_numbers, tensor_float32
from dformerpp.errors import InputError, listing
from dformerpp.processes import on_stop_signal, summed
from dformerpp.training.loading import SampleSource, batches, loader_workers
from dformerpp.training.objectives import Objective
from dformerpp.training.optimizers import create_optimizer, learning_rate
from dformerpp.training.run import Run, State
from dformerpp.training.samples import MODEL_STREAM
from dformerpp.weights.format import Weights
from dformerpp.weights.sources import BEST, LAST

LOGGED_POINTS = 200


class Loop:
    def __init__(self, fabric: Fabric, objective: Objective, samples: SampleSource, run: Run, state: State) -> None:
        self.fabric, self.objective, self.samples, self.run, self.state = fabric, objective, samples, run, state
        self.plan, self.settings = state.plan, state.plan.settings
        if fabric.device.type == "cpu":
            keep_freed_memory(TRAINING_MEGABYTES)
        if fabric.world_size > 1 and fabric.device.type == "cuda":
            synchronise_batch_norms(objective)
        objective.model.load_state_dict(objective.model.state_dict() | dict(state.model))
        optimizer = create_optimizer(objective.to(fabric.device).model, self.settings)
        if state.optimizer:
            optimizer.load_state_dict(state.optimizer)
            fabric.strategy.precision.load_state_dict(state.scaler)
        self.module, self.optimizer = fabric.setup(objective, optimizer)
        average = (state.average or state.model) if self.settings.ema else {}
        self.average = {key: value.to(fabric.device, copy=True) for key, value in average.items()}
        self.stop_requested = False
        self.saved_at = time.monotonic()
        self.unsaved: dict[str, Weights] = {}

    def train(self) -> bool:
        """Trains to the last step and returns True, or saves at a signal to stop and returns False."""
        state, steps = self.state, self.plan.steps
        # TensorBoard hides what an earlier attempt logged from `purge_step` on.
        board = TensorBoardLogger(self.run.folder, "tensorboard", version="", purge_step=state.step + 1)
        with (
            on_stop_signal(lambda _: setattr(self, "stop_requested", True)),
            tensor_float32(self.fabric.device, allowed=True),
            progress("Training", steps, state.step) as advance,
            closing(self._batches()) as loader,
            ExitStack() as ending,
        ):
            ending.callback(board.finalize, "")
            for batch in loader:
                lr = learning_rate(self.settings, state.step)
                state.unlogged_losses.append(self._update(batch, lr))
                state.step += 1
                advance(f"loss {fmean(state.unlogged_losses):.3f}")
                validating = self._is_due(self.settings.validations)
                if validating or self._is_due(LOGGED_POINTS):
                    metrics = {"loss": fmean(state.unlogged_losses), "lr": lr} | (
                        self._validate() if validating else {}
                    )
                    state.history.append({"step": state.step} | metrics)
                    state.unlogged_losses.clear()
                    board.log_metrics(metrics, state.step)
                overdue = time.monotonic() - self.saved_at > 60 * self.settings.save_minutes
                stopping, overdue = (count > 0 for count in summed([self.stop_requested, overdue], self.fabric))
                if validating or overdue or stopping:
                    self._save()
                if stopping:
                    break
        self._rescue_weights()
        return state.step == steps

    def _is_due(self, times: int) -> bool:
        """True at `times` evenly spaced steps, the last step among them."""
        return self.state.step * times // self.plan.steps > (self.state.step - 1) * times // self.plan.steps

    def _batches(self) -> Generator[list[Tensor], None, None]:
        size, fabric = self.settings.batch_size, self.fabric
        positions = (
            list(range(step * size + fabric.global_rank, (step + 1) * size, fabric.world_size))
            for step in range(self.state.step, self.plan.steps)
        )
        return batches(self.samples, positions, loader_workers(self.settings, fabric.device), fabric.device)

    def _update(self, batch: Sequence[Tensor], lr: float) -> float:
        fabric, settings = self.fabric, self.settings
        seeds = np.random.SeedSequence([settings.seed, MODEL_STREAM, self.state.step, fabric.global_rank])
        seed_random_numbers(int(seeds.generate_state(1)[0]), fabric.device)
        terms = max(summed([self.objective.terms(*batch)], fabric)[0], 1)
        parts = list(zip(*(tensor.tensor_split(settings.accumulate) for tensor in batch), strict=True))
        total = torch.zeros((), device=fabric.device)
        for number, part in enumerate(parts, 1):
            with fabric.no_backward_sync(self.module, enabled=number < len(parts)):
                share = self.module(*(tensor.to(fabric.device, non_blocking=True) for tensor in part)) / terms
                fabric.backward(share * fabric.world_size)  # DDP averages the processes' gradients
            total += share.detach()

        loss = summed([total.item()], fabric)[0]
        if settings.clip:
            norm = fabric.clip_gradients(self.module, self.optimizer, max_norm=settings.clip, error_if_nonfinite=False)
        else:
            norm = nn.utils.get_total_norm([p.grad for p in self.objective.parameters() if p.grad is not None])
        assert norm is not None
        # In fp16, gradients overflow by design now and then, and the scaler skips those steps.
        if not math.isfinite(loss) or not (settings.precision == "fp16" or norm.isfinite()):
            raise InputError(
                f"The loss or its gradient is not finite at step {self.state.step + 1}, so training stopped before "
                f"the weights changed. {self.run.folder} holds the last good state. "
                "Start a new run with a lower lr, or with the precision fp32."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_share"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            self._average()
        return loss

    def _average(self) -> None:
        """Moves the running average of the weights. Early on it forgets faster, or it would hold the first ones."""
        decay = min(self.settings.ema, (1 + self.state.step) / (10 + self.state.step))
        tensors = self.plan.config.own_tensors(self.objective.model)
        floats = [key for key, value in tensors.items() if value.is_floating_point()]
        torch._foreach_lerp_([self.average[key] for key in floats], [tensors[key] for key in floats], 1 - decay)

    def _tensors(self) -> dict[str, Tensor]:
        return {key: value.cpu() for key, value in self.plan.config.own_tensors(self.objective.model).items()}

    def _weights(self) -> Weights:
        tensors = self._tensors() | {key: value.cpu() for key, value in self.average.items()}
        return Weights(str(self.run.folder), self.plan.config, tensors, self.plan.provenance)

    def _validate(self) -> dict[str, float]:
        if self.fabric.world_size > 1:
            for buffer in (
                *self.objective.buffers(),
                *self.average.values(),
            ):  # on a CPU, each process has its own BatchNorm statistics
                torch.distributed.broadcast(buffer, 0)
        weights = self._weights()
        metrics = self.objective.validate(weights, self.fabric)
        if metrics:
            name, value = next(iter(metrics.items()))
            log.info(f"Step {self.state.step}/{self.plan.steps}: {name} {value:.2f}")
            if self.state.best is None or value > self.state.best:
                self.state.best = value
                if self.settings.keep == "best" and self.fabric.is_global_zero:
                    self._write_weights({BEST: weights})
        return metrics

    def _write_weights(self, new: dict[str, Weights]) -> None:
        """On Windows, a file that another program has open cannot be replaced. It is tried again at every save."""
        for name, weights in (self.unsaved | new).items():
            try:
                weights.save(self.run.folder / name)
                self.unsaved.pop(name, None)
            except PermissionError as error:
                if name not in self.unsaved:
                    log.warning(f"{error.filename} cannot be replaced now. Close the program that has it open.")
                self.unsaved[name] = replace(weights, tensors=copy.deepcopy(weights.tensors))

    def _rescue_weights(self) -> None:
        for name, weights in self.unsaved.items():
            weights.save(self.run.folder / f"{name}-new")
        if self.unsaved:
            raise InputError(
                f"{listing(self.unsaved)} in {self.run.folder} stayed in use, and so holds older weights. The new "
                f"ones are whole, in {listing(f'{name}-new' for name in self.unsaved)}. Put them in its place."
            )

    def _save(self) -> None:
        if self.fabric.is_global_zero:
            # The state goes last. A crash before it only makes the resumed run write the same weights again.
            weights = self._weights()
            self._write_weights({LAST: weights})
            self.state.model, self.state.average = (
                (self._tensors(), weights.tensors) if self.average else (weights.tensors, {})
            )
            self.state.optimizer = self.optimizer.state_dict()
            self.state.scaler = self.fabric.strategy.precision.state_dict()
            self.run.save(self.state)
        self.fabric.barrier()
        self.saved_at = time.monotonic()


def synchronise_batch_norms(model: nn.Module) -> None:
    """PyTorch's own conversion would drop the activation that timm's layers have inside them."""
    from timm.layers import convert_sync_batchnorm  # takes seconds

    convert_sync_batchnorm(model)


def seconds_a_step(objective: Objective, samples: SampleSource, positions: Sequence[int]) -> float:
    """Times a step without its update. The first of two tries pays for what happens only once."""
    for _ in range(2):
        started = time.monotonic()
        objective(*next(batches(samples, [positions]))).backward()
    objective.zero_grad()
    return time.monotonic() - started
