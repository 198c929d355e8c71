"""One optimiser step: the global batch that was asked for, at any number of ranks and any micro-batch."""

import gc
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lehr.errors import LehrError
from lehr.model.base import Batch, LanguageModel
from lehr.params.runtime import Runtime
from lehr.train import accelerate
from lehr.train.checkpoint import Checkpoint
from lehr.train.job import Job
from lehr.train.precision import DTYPES, LossScaler, autocast, choose_precision
from lehr.train.prefetch import Prefetcher
from lehr.train.ranks import Ranks

# Where `micro_batch: auto` starts. A CPU gains nothing from more, and is killed, not told, when memory runs out.
_TOKENS_A_PASS = {"cpu": 4096, "cuda": 1 << 17}


def trained_weights(model: LanguageModel) -> dict[str, Tensor]:
    """The live tensors of a model that training changes."""
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    everything = model.state_dict(keep_vars=True)
    return {n: t.detach() for n, t in everything.items() if n in trained or not isinstance(t, nn.Parameter)}


class Stepper:
    """Holds the model and the optimiser on the device, and moves them on by a step."""

    def __init__(self, job: Job, runtime: Runtime, ranks: Ranks) -> None:
        self.job, self.feed, self.runtime, self.ranks = job, job.feed, runtime, ranks
        self.sharded = runtime.parallelism == "fsdp" and ranks.size > 1
        self.precision = choose_precision(runtime.precision, ranks.device)
        try:
            self.model = (self._shard() if self.sharded else job.model.to(ranks.device)).train()
            self.optimizer = job.build_optimizer(self.model, job.optimizer, DTYPES[self.precision])
        except torch.OutOfMemoryError:
            raise LehrError(
                f"{job.name}: the model and its optimiser do not fit on one device. Spread them over more, with "
                "runtime.parallelism: fsdp."
            ) from None
        if not self.optimizer.rules:
            raise LehrError(f"{job.name}: every part of the model is frozen, so there is nothing to train.")
        if self.sharded and (odd := [each for each in self.optimizer.rules if each.parameters and not each.shardable]):
            raise LehrError(
                f"{job.name}: runtime.parallelism: fsdp does not work with {type(odd[0]).__name__}. Use ddp."
            )
        self.scaler = LossScaler(ranks.device) if self.precision == "fp16" else None
        wanted = runtime.micro_batch
        self.micro_batch = max(1, _TOKENS_A_PASS[ranks.device.type] // job.feed.length) if wanted == "auto" else wanted
        self.prefetcher = Prefetcher(job.feed, ranks.device)
        self.looks_ahead = ranks.device.type == "cuda" and not job.feed.uneven  # A CPU has no core to spare for it.
        self.dropped: set[int] = set()
        """Items that did not fit in memory on their own."""
        self.compiled, self.compile_seconds = False, 0.0
        self.parallel: nn.Module = self.model
        self.reducing = False
        self.changes = ExitStack()

    def prepare(self, step: int, flops: float) -> None:
        """Connect the ranks, compile and find a micro-batch that fits, before the clock starts."""
        started, device = time.perf_counter(), self.ranks.device
        if self.runtime.activation_checkpointing:
            self.changes.enter_context(accelerate.checkpointed_activations(self.model))
        if not self.sharded:  # First, so that the trials see the memory that DDP takes.
            self.parallel = accelerate.data_parallel(self.model, self.ranks)
        on_gpu = device.type == "cuda"
        if self.sharded and on_gpu and self.runtime.micro_batch == "auto":
            self._grow(self._share(step))
        wanted, shapes = self.runtime.compile, self.feed.shape_steps
        if wanted is True or (wanted == "auto" and shapes and accelerate.compile_repays(flops, device)):
            steps = [step, *(later for later in shapes if later > step)]
            self.changes.callback(accelerate.uncompile, self.model)
            self.compiled = accelerate.compile_model(
                self.model,
                lambda: self._trial(*map(self._share, steps)),
                dynamic=not shapes,
                retriable=not self.sharded,
            )
        if on_gpu and not self.compiled:
            self._trial(self._share(step))
        self.compile_seconds = time.perf_counter() - started

    def weights(self) -> dict[str, Tensor]:
        """The live tensors of the model that training changes."""
        return trained_weights(self.model)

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
        weight = self.feed.weight(items) or 1
        # Gradients are averaged over ranks, and the loss is a mean over the whole batch's tokens, wherever they are.
        factor: Any = self.ranks.size / weight * (self.scaler.scale if self.scaler else 1.0)
        upcoming = self._share(step + 1) if self.looks_ahead and step + 1 < self.job.curve.steps else None
        nats, counted = self.ranks.total(self._accumulate(self.ranks.share(items), factor, upcoming))
        loss, unscale = nats / counted, (1 / self.scaler.scale if self.scaler else None)
        if self.feed.uneven:  # Some rank may have dropped an item.
            unscale = weight / counted * (1 if unscale is None else unscale)
        norm, skipped = self.optimizer.step(multiplier, loss, unscale)
        figures = {"loss": loss, "grad_norm": norm, "skipped": skipped, **self.model.statistics()}
        if self.scaler:
            figures["loss_scale"] = self.scaler.scale.clone()
            self.scaler.update(skipped)
        return figures

    @contextmanager
    def scoring(self) -> Iterator[LanguageModel]:
        """The model, ready to be scored. Ranks may run different numbers of passes."""
        with ExitStack() as stack:
            for context in (torch.no_grad(), autocast(self.ranks.device, self.precision), self._eagerly()):
                stack.enter_context(context)
            if self.sharded:
                from lehr.train.fsdp import in_lockstep

                stack.enter_context(in_lockstep(self.model, self.ranks))
            yield self.model.eval()
        self.model.train().statistics()

    def finish(self, final: Checkpoint | None) -> None:
        """Leave the job's model whole, plain and trained."""
        self.changes.close()
        if self.sharded and final:
            self.optimizer.rules.clear()  # Its state makes room for the whole model.
            final.read(trained_weights(self.job.model))
            try:
                self.job.model.to(self.ranks.device)
            except torch.OutOfMemoryError:  # It can still be saved.
                self.job.model.cpu()

    def _shard(self) -> LanguageModel:
        from lehr.train.fsdp import sharded_copy

        if not any(parameter.requires_grad for parameter in self.job.model.parameters()):
            raise LehrError(
                f"{self.job.name}: runtime.parallelism: fsdp shards float weights, and this model trains none, as it "
                "is ternary or frozen. Use ddp."
            )
        return sharded_copy(self.job.model, self.ranks)

    def _share(self, step: int) -> Sequence[int]:
        return self.ranks.share(self.feed.items(step))

    def _trial(self, *shares: Sequence[int]) -> None:
        """Passes that leave no trace, but for a smaller micro-batch."""
        saved = self.model.state_dict(keep_vars=True).values()
        buffers = [(each, each.clone()) for each in saved if not isinstance(each, nn.Parameter)]
        try:
            for items in shares:
                self._accumulate(items, 1.0, reduce=False)
        finally:
            self._forget_passes()
            for buffer, before in buffers:
                buffer.data.copy_(before)

    def _grow(self, items: Sequence[int]) -> None:
        """FSDP cannot back off, as every pass is a collective. So double from 1 while the memory surely allows it."""
        device, most, self.micro_batch = self.ranks.device, self.micro_batch, 1
        while True:
            torch.cuda.reset_peak_memory_stats(device)
            idle = torch.cuda.memory_allocated(device)
            self._trial(items[: 2 * self.micro_batch])
            doubled = 2 * torch.cuda.max_memory_allocated(device) - idle
            full = doubled > 0.8 * torch.cuda.get_device_properties(device).total_memory
            full, more = self.ranks.any(full or 2 * self.micro_batch > most, self.micro_batch < len(items))
            if full or not more:
                return
            self.micro_batch *= 2

    def _accumulate(
        self, items: Sequence[int], factor: Any, upcoming: Sequence[int] | None = None, reduce: bool = True
    ) -> Tensor:
        """The summed loss and the weight of this rank's items. Running out of memory redoes them in smaller passes."""
        while True:
            kept = [item for item in items if item not in self.dropped] if self.dropped else items
            suspect: list[int] = []
            try:
                return self._passes(kept, factor, suspect, upcoming, reduce)
            except RuntimeError as error:
                if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                    raise
                if self.reducing or self.sharded:  # The other ranks hold half of a sum that this one cannot finish.
                    raise LehrError(self._advice()) from None
            self._forget_passes()
            gc.collect()
            torch.cuda.empty_cache()
            if min(self.micro_batch, len(kept)) > 1:
                self.micro_batch = min(self.micro_batch, len(kept)) // 2
                self._tell(f"out of memory, so the micro-batch is now {self.micro_batch}. The batch stays the same.")
            elif self.feed.uneven and suspect:
                self.dropped.add(suspect[-1])
                self._tell(f"example {suspect[-1]} does not fit in memory, and is skipped from here on.")
            else:
                raise LehrError(self._advice())

    def _passes(
        self, items: Sequence[int], factor: Any, suspect: list[int], upcoming: Sequence[int] | None, reduce: bool
    ) -> Tensor:
        totals = torch.zeros(2, device=self.ranks.device)
        totals[1:].fill_(self.feed.weight(items))
        singly = self.feed.uneven and self.micro_batch == 1  # So that the one that does not fit is known.
        groups = [[item] for item in items] if singly else [items] if len(items) else []
        passes = [(group, batch) for group in groups for batch in self.prefetcher.batches(group, self.micro_batch)]
        if upcoming:
            self.prefetcher.start(upcoming, self.micro_batch)
        reduce = reduce and self.parallel is not self.model
        # DDP reduces during the last backward pass. Where that one might run out of memory, it is an idle one.
        idle = int(not passes or (reduce and self.feed.uneven))
        if self.sharded:
            idle = max(1, *self.ranks.gather(len(passes))) - len(passes)
        for index, (group, batch) in enumerate(passes, 1):
            suspect[:] = group[:1]
            totals[0] += self._backward(batch, factor, reduce and not idle and index == len(passes))
        for _ in range(idle):
            with self._eagerly():
                self._backward(Batch.idle(), 0.0, reduce)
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

    def _eagerly(self) -> Any:
        """Passes of odd shapes are not worth compiling."""
        return torch.compiler.set_stance("force_eager") if self.compiled else nullcontext()

    def _forget_passes(self) -> None:
        self.optimizer.zero_grad()
        self.model.statistics()

    def _tell(self, message: str) -> None:
        """A warning from whichever rank it concerns."""
        place = f"rank {self.ranks.rank}: " if self.ranks.size > 1 else ""
        print(f"warning: {self.job.name}: {place}{message}", file=sys.stderr, flush=True)

    def _advice(self) -> str:
        options = [
            f"runtime.micro_batch below {self.micro_batch}" * (self.micro_batch > 1),
            "runtime.activation_checkpointing: true" * (not self.runtime.activation_checkpointing),
            "runtime.parallelism: fsdp" * (self.ranks.size > 1 and not self.sharded),
            "more or larger devices",
        ]
        return f"{self.job.name}: out of memory. To go on, try {', or '.join(filter(None, options))}."
