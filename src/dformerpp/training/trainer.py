"""The training loop, for any task, device and number of processes."""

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
from torch.optim.swa_utils import get_ema_multi_avg_fn

from dformerpp.console import log, progress
from dformerpp.devices import seed_random_numbers, tensor_float32
from dformerpp.errors import InputError, listing
from dformerpp.processes import on_stop_signal, summed
from dformerpp.training.loading import batches, loader_workers
from dformerpp.training.optimizers import create_optimizer, learning_rate
from dformerpp.training.run_folder import Checkpoint, RunFolder
from dformerpp.training.samples import MODEL_STREAM
from dformerpp.training.tasks.task import Task
from dformerpp.weights.format import Weights
from dformerpp.weights.sources import BEST, LAST

LOGGED_POINTS = 200


class Trainer:
    def __init__(self, fabric: Fabric, task: Task, folder: RunFolder, checkpoint: Checkpoint) -> None:
        """`task` has been set up."""
        self.fabric, self.task, self.folder, self.checkpoint = fabric, task, folder, checkpoint
        self.plan, self.settings = checkpoint.plan, checkpoint.plan.settings
        if fabric.world_size > 1 and fabric.device.type == "cuda":
            synchronise_batch_norms(task)
        task.model.load_state_dict(task.model.state_dict() | dict(checkpoint.model))
        optimizer = create_optimizer(task.to(fabric.device).model, self.settings)
        if checkpoint.optimizer:
            optimizer.load_state_dict(checkpoint.optimizer)
            fabric.strategy.precision.load_state_dict(checkpoint.scaler)
        self.module, self.optimizer = fabric.setup(task, optimizer)
        average = (checkpoint.average or checkpoint.model) if self.settings.ema else {}
        self.average = {key: value.to(fabric.device, copy=True) for key, value in average.items()}
        self.stop_requested = False
        self.saved_at = time.monotonic()
        self.unsaved: dict[str, Weights] = {}

    def train(self) -> bool:
        """Trains to the last step and returns True, or saves at a signal to stop and returns False."""
        checkpoint, steps = self.checkpoint, self.plan.steps
        # TensorBoard hides what an earlier attempt logged from `purge_step` on.
        board = TensorBoardLogger(self.folder.path, "tensorboard", version="", purge_step=checkpoint.step + 1)
        with (
            on_stop_signal(self._request_stop),
            tensor_float32(self.fabric.device, allowed=True),
            progress("Training", steps, checkpoint.step) as advance,
            closing(self._batches()) as loader,
            ExitStack() as ending,
        ):
            ending.callback(board.finalize, "")
            for batch in loader:
                lr = learning_rate(self.settings, checkpoint.step)
                checkpoint.unlogged_losses.append(self._update(batch, lr))
                checkpoint.step += 1
                advance(f"loss {fmean(checkpoint.unlogged_losses):.3f}")
                validating = self._is_due(self.settings.validations)
                if validating or self._is_due(LOGGED_POINTS):
                    self._log(board, lr, self._validate() if validating else {})
                stopping, overdue = self._agree_on_saving()
                if validating or overdue or stopping:
                    self._save()
                if stopping:
                    break
        self._save_blocked_weights()
        return checkpoint.step == steps

    def _log(self, board: TensorBoardLogger, lr: float, validation: dict[str, float]) -> None:
        checkpoint = self.checkpoint
        metrics = {"loss": fmean(checkpoint.unlogged_losses), "lr": lr} | validation
        checkpoint.history.append({"step": checkpoint.step} | metrics)
        checkpoint.unlogged_losses.clear()
        board.log_metrics(metrics, checkpoint.step)

    def _agree_on_saving(self) -> tuple[bool, bool]:
        """Whether any process has been told to stop, and whether any finds a save overdue."""
        overdue = time.monotonic() - self.saved_at > 60 * self.settings.save_minutes
        stop_votes, overdue_votes = summed([self.stop_requested, overdue], self.fabric)
        return stop_votes > 0, overdue_votes > 0

    def _request_stop(self, _signal_number: int) -> None:
        self.stop_requested = True

    def _is_due(self, times: int) -> bool:
        """True at `times` evenly spaced steps, the last step among them."""
        return self.checkpoint.step * times // self.plan.steps > (self.checkpoint.step - 1) * times // self.plan.steps

    def _batches(self) -> Generator[list[Tensor], None, None]:
        size, fabric = self.settings.batch_size, self.fabric
        positions = (
            list(range(step * size + fabric.global_rank, (step + 1) * size, fabric.world_size))
            for step in range(self.checkpoint.step, self.plan.steps)
        )
        return batches(self.task.samples, positions, loader_workers(self.settings, fabric.device), fabric.device)

    def _update(self, batch: Sequence[Tensor], lr: float) -> float:
        fabric, settings = self.fabric, self.settings
        seeds = np.random.SeedSequence([settings.seed, MODEL_STREAM, self.checkpoint.step, fabric.global_rank])
        seed_random_numbers(int(seeds.generate_state(1)[0]), fabric.device)
        terms = max(summed([self.task.loss_terms(*batch)], fabric)[0], 1)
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
            norm = nn.utils.get_total_norm([p.grad for p in self.task.parameters() if p.grad is not None])
        assert norm is not None
        # In fp16, gradients overflow by design now and then, and the scaler skips those steps.
        if not math.isfinite(loss) or not (settings.precision == "fp16" or norm.isfinite()):
            raise InputError(
                f"The loss or its gradient is not finite at step {self.checkpoint.step + 1}, so training stopped "
                f"before the weights changed. {self.folder.path} holds the last good state. "
                "Start a new run with a lower lr, or with the precision fp32."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_share"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            self._update_average()
        return loss

    def _update_average(self) -> None:
        """Early on, the running average forgets faster, or the random first weights would linger in it."""
        decay = min(self.settings.ema, (1 + self.checkpoint.step) / (10 + self.checkpoint.step))
        tensors = self._stored_tensors()
        floats = [key for key, value in tensors.items() if value.is_floating_point()]
        get_ema_multi_avg_fn(decay)([self.average[key] for key in floats], [tensors[key] for key in floats], None)

    def _stored_tensors(self) -> dict[str, Tensor]:
        return self.plan.config.stored_part(self.task.model.state_dict())

    def _weights(self) -> Weights:
        tensors = _on_cpu(self._stored_tensors() | self.average)
        return Weights(str(self.folder.path), self.plan.config, tensors, provenance=self.plan.provenance)

    def _validate(self) -> dict[str, float]:
        if self.fabric.world_size > 1:
            # On a CPU, each process has its own BatchNorm statistics.
            for buffer in (*self.task.buffers(), *self.average.values()):
                torch.distributed.broadcast(buffer, 0)
        weights = self._weights()
        metrics = self.task.validate(weights, self.fabric)
        if metrics:
            name, value = next(iter(metrics.items()))
            log.info(f"Step {self.checkpoint.step}/{self.plan.steps}: {name} {value:.2f}")
            if self.checkpoint.best is None or value > self.checkpoint.best:
                self.checkpoint.best = value
                if self.settings.keep == "best" and self.fabric.is_global_zero:
                    self._write_weights({BEST: weights})
        return metrics

    def _write_weights(self, new: dict[str, Weights]) -> None:
        """On Windows, a file that another program has open cannot be replaced. It is tried again at every save."""
        for name, weights in (self.unsaved | new).items():
            try:
                weights.save(self.folder.path / name)
                self.unsaved.pop(name, None)
            except PermissionError as error:
                if name not in self.unsaved:
                    log.warning(f"{error.filename} cannot be replaced now. Close the program that has it open.")
                self.unsaved[name] = replace(weights, tensors=copy.deepcopy(weights.tensors))

    def _save_blocked_weights(self) -> None:
        """Weights whose folder stayed in use to the end are written beside it."""
        for name, weights in self.unsaved.items():
            weights.save(self.folder.path / f"{name}-new")
        if self.unsaved:
            raise InputError(
                f"{listing(self.unsaved)} in {self.folder.path} stayed in use, and so holds older weights. The new "
                f"ones are whole, in {listing(f'{name}-new' for name in self.unsaved)}. Put them in its place."
            )

    def _save(self) -> None:
        if self.fabric.is_global_zero:
            # The state goes last. A crash before it only makes the resumed run write the same weights again.
            weights = self._weights()
            self._write_weights({LAST: weights})
            if self.average:
                self.checkpoint.model, self.checkpoint.average = _on_cpu(self._stored_tensors()), weights.tensors
            else:
                self.checkpoint.model = weights.tensors
            self.checkpoint.optimizer = self.optimizer.state_dict()
            self.checkpoint.scaler = self.fabric.strategy.precision.state_dict()
            self.folder.save(self.checkpoint)
        self.fabric.barrier()
        self.saved_at = time.monotonic()


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: value.cpu() for key, value in tensors.items()}


def synchronise_batch_norms(model: nn.Module) -> None:
    """PyTorch's own conversion would drop the activation that timm's layers have inside them."""
    from timm.layers import convert_sync_batchnorm  # takes seconds

    convert_sync_batchnorm(model)
