"""One optimiser step: the global batch that was asked for, at any number of ranks and any micro-batch."""

import gc
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lehr.console import warn
from lehr.errors import LehrError
from lehr.model.base import Batch
from lehr.params.runtime import Runtime
from lehr.train import accelerate
from lehr.train.job import Job
from lehr.train.precision import DTYPES, LossScaler, autocast, choose_precision
from lehr.train.ranks import Ranks

# Where `micro_batch: auto` starts. A CPU gains nothing from more, and is killed, not told, when memory runs out.
_TOKENS_A_PASS = {"cpu": 4096, "cuda": 1 << 17}


class Stepper:
    """Holds the model and the optimiser on the device, and moves them on by a step."""

    def __init__(self, job: Job, runtime: Runtime, ranks: Ranks) -> None:
        model, feed = job.model, job.feed
        self.model, self.feed, self.runtime, self.ranks = model.to(ranks.device).train(), feed, runtime, ranks
        self.precision = choose_precision(runtime.precision, ranks.device)
        self.optimizer = job.build_optimizer(model, job.optimizer, DTYPES[self.precision])
        self.scaler = LossScaler(ranks.device) if self.precision == "fp16" else None
        wanted = runtime.micro_batch
        self.micro_batch = max(1, _TOKENS_A_PASS[ranks.device.type] // feed.length) if wanted == "auto" else wanted
        self.dropped: set[int] = set()
        """Items that did not fit in memory on their own."""
        self.compiled, self.compile_seconds = False, 0.0
        self.parallel: nn.Module = model
        self.reducing = False

    def prepare(self, step: int, flops: float) -> None:
        """Compile, find a micro-batch that fits and connect the ranks, before the clock starts."""
        started, device = time.perf_counter(), self.ranks.device
        if self.runtime.activation_checkpointing:
            accelerate.checkpoint_activations(self.model)

        def trial() -> None:
            self._accumulate(self.ranks.share(self.feed.items(step)), 1.0)

        wanted = self.runtime.compile
        if wanted is True or (wanted == "auto" and not self.feed.uneven and accelerate.compile_repays(flops, device)):
            self.compiled = accelerate.compile_model(self.model, trial, dynamic=self.feed.uneven)
        if device.type == "cuda" and not self.compiled:
            trial()
        self.optimizer.zero_grad()
        self.model.statistics()
        self.parallel = accelerate.data_parallel(self.model, self.ranks, self.feed.uneven)
        self.compile_seconds = time.perf_counter() - started

    def weights(self) -> dict[str, Tensor]:
        """The live tensors of the model that training changes."""
        everything = self.model.state_dict(keep_vars=True)
        trained = {name for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        return {n: t.detach() for n, t in everything.items() if n in trained or not isinstance(t, nn.Parameter)}

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the optimiser and the loss scaler."""
        return self.optimizer.state() | (self.scaler.state() if self.scaler else {})

    def step(self, step: int, multiplier: float, seed: int) -> dict[str, Tensor]:
        """Take a step. The figures that it returns are still on the device, so the host does not wait for it."""
        # Seeding each step spares checkpoints the generators' state.
        torch.default_generator.manual_seed(seed + step)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed + step)
        items = self.feed.items(step)
        weight = self.feed.weight(items)
        # DDP averages over ranks, and the loss is a mean over the whole batch's tokens, wherever they are.
        factor: Any = self.ranks.size / weight * (self.scaler.scale if self.scaler else 1.0)
        nats, counted = self.ranks.total(self._accumulate(self.ranks.share(items), factor))
        loss, unscale = nats / counted, (1 / self.scaler.scale if self.scaler else None)
        if self.feed.uneven:  # Some rank may have dropped an item.
            unscale = weight / counted * (1 if unscale is None else unscale)
        norm, skipped = self.optimizer.step(multiplier, loss, unscale)
        if self.scaler:
            self.scaler.update(skipped)
        return {"loss": loss, "grad_norm": norm, "skipped": skipped, **self.model.statistics()}

    def _accumulate(self, items: Sequence[int], factor: Any) -> Tensor:
        """The summed loss and the weight of this rank's items. Running out of memory redoes them in smaller passes."""
        while True:
            kept = [item for item in items if item not in self.dropped] if self.dropped else items
            suspect: list[int] = []
            try:
                return self._passes(kept, factor, suspect)
            except torch.OutOfMemoryError:
                if self.reducing:  # The other ranks hold half of a sum that this one cannot finish.
                    raise LehrError(self._advice()) from None
            self.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            if min(self.micro_batch, len(kept)) > 1:
                self.micro_batch = min(self.micro_batch, len(kept)) // 2
                warn(f"out of memory, so the micro-batch is now {self.micro_batch}. The batch stays the same.")
            elif self.feed.uneven and suspect:
                self.dropped.add(suspect[-1])
                warn(f"example {suspect[-1]} does not fit in memory, and is skipped from here on.")
            else:
                raise LehrError(self._advice())

    def _passes(self, items: Sequence[int], factor: Any, suspect: list[int]) -> Tensor:
        totals = torch.zeros(2, device=self.ranks.device)
        totals[1:].fill_(self.feed.weight(items))
        shared = self.parallel is not self.model
        # Gradients are reduced during the last backward pass. Where that one might run out of memory, it is idle.
        idle_last = not items or (shared and self.feed.uneven)
        groups = [[item] for item in items] if self.feed.uneven and self.micro_batch == 1 else [items]
        for group in groups:
            suspect[:] = group[:1]
            batches = list(self.feed.batches(group, self.micro_batch))
            for batch in batches:
                totals[0] += self._backward(batch, factor, reduce=shared and not idle_last and batch is batches[-1])
        if idle_last:
            self._backward(Batch.idle(), 0.0, reduce=shared)
        return totals

    def _backward(self, batch: Batch, factor: Any, reduce: bool) -> Tensor:
        alone = reduce or self.parallel is self.model
        with nullcontext() if alone else self.parallel.no_sync():  # type: ignore[operator]
            with autocast(self.ranks.device, self.precision):
                nats = self.parallel(batch.to(self.ranks.device))
            self.reducing = reduce
            (nats * factor).backward()
            self.reducing = False
        return nats.detach()

    def _advice(self) -> str:
        lower = f"set runtime.micro_batch below {self.micro_batch}, " if self.micro_batch > 1 else ""
        return (
            f"Out of memory. To go on from the last checkpoint, {lower}set runtime.activation_checkpointing: true, "
            "or use a larger device."
        )
