"""One optimiser step: the global batch that was asked for, at any number of ranks and any micro-batch."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lehr.errors import LehrError, is_out_of_memory
from lehr.hardware import TRAINING_TOKENS
from lehr.model import devices
from lehr.model.devices import DTYPES
from lehr.model.language_model import Batch, LanguageModel
from lehr.model.transformer import Transformer
from lehr.params.runtime import Runtime
from lehr.train.checkpoint.on_disk import Checkpoint
from lehr.train.compiler import BlockCompiler, blames_compiler, compile_repays
from lehr.train.ddp import DataParallel
from lehr.train.job import Job
from lehr.train.loaders.feed import OnPolicyFeed, Prefetcher
from lehr.train.loaders.pairs_feed import PairsFeed
from lehr.train.optim.average import WeightAverage
from lehr.train.pass_graphs import PassGraphs, suits_graphs
from lehr.train.precision import LossScaler, allow_tf32, autocast, choose_precision
from lehr.train.ranks import Ranks


class DoesNotFit(LehrError):
    """A step ran out of memory, and a smaller pass is no way out."""


class Stepper:
    """Holds the model and the optimiser on the device, and moves them on by a step. `Loop` decides when.

    A step's batch is a list of the feed's items, such as sequences. Each rank takes its share of them, in passes of
    `micro_batch` items whose gradients accumulate.
    """

    def __init__(self, job: Job, runtime: Runtime, ranks: Ranks) -> None:
        self.job, self.feed, self.runtime, self.ranks = job, job.feed, runtime, ranks
        self.parallelism = DataParallel(job, ranks)
        if runtime.parallelism == "fsdp" and ranks.size > 1:
            from lehr.train.fsdp import FullySharded  # Importing torch's FSDP takes seconds.

            self.parallelism = FullySharded(job, ranks)
        self.precision = choose_precision(runtime.precision, ranks.device, job.model.profile.width)
        allow_tf32(ranks.device, self.precision)
        with self._explaining_a_model_too_large():
            self.model = self.parallelism.place(DTYPES[self.precision]).train()
            self.optimizer = job.build_optimizer(self.model, job.optimizer, DTYPES[self.precision])
            self.average = WeightAverage(self.model, job.average_weights) if job.average_weights else None
        if not self.optimizer.rules:
            raise LehrError(f"{job.name}: every part of the model is frozen, so there is nothing to train.")
        for rule in self.optimizer.rules:
            if self.optimizer.sharded and rule.parameters and not rule.shardable:
                kind = type(rule).__name__
                raise LehrError(f"{job.name}: runtime.parallelism: fsdp does not work with {kind}. Use ddp.")
        self.scaler = LossScaler(ranks.device) if self.precision == "fp16" else None
        usual_size = max(1, TRAINING_TOKENS[ranks.device.type] // job.feed.length)
        self.micro_batch = runtime.micro_batch if runtime.micro_batch != "auto" else usual_size
        """The items in a pass. It changes the memory and the speed of a step, and never its batch."""
        self.prefetcher = Prefetcher(job.feed, ranks.device)
        can_read_ahead = not (job.feed.uneven or isinstance(job.feed, OnPolicyFeed))
        self.prefetches = can_read_ahead and ranks.device.type == "cuda"  # A CPU has no core to spare for it.
        self.dropped: set[int] = set()
        """Items that did not fit in memory on their own."""
        self.blocks = BlockCompiler(self.model, runtime.activation_checkpointing)
        self.graphs: PassGraphs | None = None
        self.compile_seconds = 0.0
        # These two say where a step was when it ran out of memory.
        self.reducing = False
        self.item_in_pass: int | None = None

    @property
    def compiled(self) -> bool:
        """Whether training passes really run compiled."""
        return self.blocks.compiled

    def prepare(self, step: int, tokens: int) -> None:
        """Connect the ranks, find a micro-batch that fits and compile for it, before the clock starts.

        `tokens` are those of the whole run.
        """
        started = time.perf_counter()
        compiling = self.runtime.compile
        if compiling == "auto":
            repays = compile_repays(self.model, tokens / self.ranks.size, self.ranks.device)
            compiling = bool(self.feed.shape_steps) and repays
        self._regularise(step)
        self.parallelism.connect()  # First, so that the trials see the memory that it takes.
        if compiling or self.ranks.device.type != "cpu":  # Trials follow, which need batches.
            self._sample(step)
        if self.ranks.device.type != "cpu":
            self._rehearse_update()
            # Sizing comes first, as each size costs a compilation. The user's own size may fit only when compiled.
            if self.runtime.micro_batch == "auto" or not compiling:
                self._fit_micro_batch(self._share(step))
        if compiling:
            later_shapes = [later for later in self.feed.shape_steps if later > step]
            self._compile([step, *later_shapes])
        elif self.feed.uneven and not self.runtime.activation_checkpointing:
            with autocast(self.ranks.device, self.precision), devices.varying_shapes():
                self.graphs = PassGraphs(self.model) if suits_graphs(self.model) else None
        self.compile_seconds = time.perf_counter() - started

    def step(self, step: int, multiplier: float, seed: int) -> dict[str, Tensor]:
        """Take a step at `multiplier` times the peak learning rate.

        The figures that it returns are still on the device, so the host does not wait for the step to end.
        """
        devices.seed_generators(self.ranks.device, seed + step)  # This spares checkpoints the generators' state.
        self._regularise(step)
        sampled = self._sample(step)
        items = self.feed.items(step)
        planned_weight = self.feed.weight(items) or 1
        loss_scale: Any = self.scaler.scale if self.scaler else 1.0
        # Gradients are averaged over ranks, and the loss is a mean over the whole batch's tokens, wherever they are.
        factor = self.ranks.size / planned_weight * loss_scale
        has_next_step = step + 1 < self.job.curve.steps
        next_items = self._share(step + 1) if self.prefetches and has_next_step else None

        sums = self._accumulate(self.ranks.share(items), factor, next_items)
        totals = dict(zip(sums, self.ranks.total(torch.stack(list(sums.values()))), strict=True))
        weight = totals.pop("weight")
        figures = {name: total / weight for name, total in totals.items()}

        unscale = 1 / self.scaler.scale if self.scaler else None
        if self.feed.uneven:  # Some rank may have dropped an item, which leaves less weight than was planned.
            unscale = planned_weight / weight * (1 if unscale is None else unscale)
        figures["grad_norm"], figures["skipped"] = self.optimizer.step(multiplier, figures["loss"], unscale)
        if self.average:
            self.average.update(step + 1)
        figures |= self.model.statistics()
        figures |= {name: weight.new_full((), float(value)) for name, value in sampled.items()}
        if self.scaler:
            figures["loss_scale"] = self.scaler.scale.clone()
            self.scaler.update(figures["skipped"])
        return figures

    @contextmanager
    def scoring(self) -> Iterator[LanguageModel]:
        """The model, ready to be scored. Ranks may run different numbers of passes."""
        with (
            torch.no_grad(),
            self.average.in_place() if self.average else nullcontext(),
            autocast(self.ranks.device, self.precision),
            self.blocks.eagerly(),
            devices.varying_shapes(),
            self.parallelism.scoring(),
        ):
            yield self.model.eval()
        self.model.train().statistics()  # Reading them resets them, so scoring adds nothing to the next step's.

    def weights(self) -> dict[str, Tensor]:
        """The live tensors of the model that training changes, or their averages if it keeps those."""
        return self.model.trained_weights() | (self.average.averages if self.average else {})

    def state(self) -> dict[str, Tensor]:
        """The other live tensors that a resume needs: the optimiser's, the loss scaler's and the unaveraged weights."""
        state = self.optimizer.state()
        for part in (self.scaler, self.average):
            if part is not None:
                state |= part.state()
        return state

    def load(self, checkpoint: Checkpoint, with_state: bool) -> None:
        """Copy a checkpoint into the model and, `with_state`, into the optimiser."""
        notes = checkpoint.read(self.weights(), self.state() if with_state else None)
        if self.average and not with_state:  # The unaveraged weights are a part of the state.
            self.average.adopt()
        self.dropped = set(notes.get("dropped", ()))

    def finish(self, final: Checkpoint | None) -> None:
        """Leave the job's model whole, plain and trained. One that was sharded is in the host's memory."""
        self.blocks.restore()
        self._drop_graphs()
        if self.average:
            self.average.adopt()
        if final and self.model is not self.job.model:  # The job's own stayed behind, and a sharded copy trained.
            final.read(self.job.model.trained_weights())

    def _regularise(self, step: int) -> None:
        if self.job.regularisation and isinstance(self.model, Transformer):
            now = self.job.regularisation(step + 1)
            self.model.set_dropout(now.dropout, now.embedding_dropout, now.dropout_seed)
            self.optimizer.set_decays(now.weight_decay, now.embedding_decay)

    def _sample(self, step: int) -> dict[str, float]:
        if not isinstance(self.feed, OnPolicyFeed):
            return {}
        with self.scoring() as model:
            return self.feed.sample(model, step)

    def _share(self, step: int) -> Sequence[int]:
        return self.ranks.share(self.feed.items(step))

    def _rehearse_update(self) -> None:
        """A step on an idle batch, whose update is skipped because its loss is given as NaN.

        NCCL takes its buffers at its first collective, and the optimiser needs room of its own. Both then count when
        the micro-batch is chosen.
        """
        with self._explaining_a_model_too_large():
            self._pass(Batch.idle(), 0.0, last=True)
            self.optimizer.step(0.0, torch.full((), torch.nan, device=self.ranks.device))

    def _fit_micro_batch(self, share: Sequence[int]) -> None:
        """Find a size that fits a GPU, in eager mode, which needs more memory than compiled graphs do."""
        has_examples = isinstance(self.feed, PairsFeed) and not isinstance(self.feed, OnPolicyFeed)
        if has_examples and not self.parallelism.can_redo_a_pass:  # No later pass may be larger than the trials'.
            share = [self.feed.longest_item] * len(share)  # type: ignore[attr-defined]
        if self.runtime.micro_batch != "auto":
            self._trial(share)
            return
        if not self.feed.uneven:
            self.micro_batch = even_size(self.micro_batch, len(share))
        spare_share = self.parallelism.spare_memory if self.ranks.size > 1 else 0
        spare_bytes = spare_share * devices.total_memory(self.ranks.device)
        if not self.parallelism.can_redo_a_pass:
            self._grow_micro_batch(share, spare_bytes)
            return
        ballast = torch.empty(int(spare_bytes), dtype=torch.uint8, device=self.ranks.device)
        self._trial(share)  # It shrinks the micro-batch until a step fits beside the ballast.
        del ballast

    def _grow_micro_batch(self, share: Sequence[int], spare_bytes: float) -> None:
        """Where running out of memory is fatal: double the size from 1, for as long as twice the peak would fit."""
        device = self.ranks.device
        largest = min(self.micro_batch, len(share))
        usable_bytes = devices.total_memory(device) - spare_bytes
        self.micro_batch = 1
        while True:
            torch.cuda.reset_peak_memory_stats(device)
            at_rest = torch.cuda.memory_allocated(device)
            self._trial(share[: 2 * self.micro_batch])
            doubled_peak = 2 * torch.cuda.max_memory_allocated(device) - at_rest
            any_is_full, any_wants_more = self.ranks.any(doubled_peak > usable_bytes, self.micro_batch < largest)
            if any_is_full or not any_wants_more:
                break
            self.micro_batch *= 2
        if not self.feed.uneven:
            self.micro_batch = even_size(self.micro_batch, len(share))

    def _compile(self, steps: Sequence[int]) -> None:
        """Build the graphs that these steps need."""
        self.blocks.compile(dynamic=not self.feed.shape_steps)
        try:
            for step in steps:
                self._trial(self._share(step))
        except Exception as error:  # A block catches its own failures, but its backward pass is compiled later.
            if not (self.parallelism.can_redo_a_pass and self.compiled and blames_compiler(error)):
                raise
            self.blocks.give_up(error)
        if len(self._share(steps[0])):  # Or this rank has had only idle passes, which are eager.
            self.blocks.confirm()

    def _trial(self, items: Sequence[int]) -> None:
        """Passes that leave no trace, but for a smaller micro-batch."""
        tensors = self.model.state_dict(keep_vars=True).values()
        buffers = [(tensor, tensor.clone()) for tensor in tensors if not isinstance(tensor, nn.Parameter)]
        try:
            self._accumulate(items, 1.0, trial=True)
        except DoesNotFit:
            # Where a pass can be redone, the real step has the last word, as it may be compiled or skip an example.
            if not self.parallelism.can_redo_a_pass:
                raise
        finally:
            self._forget_passes()
            for buffer, before in buffers:
                buffer.data.copy_(before)

    def _accumulate(
        self, items: Sequence[int], factor: Any, next_items: Sequence[int] | None = None, trial: bool = False
    ) -> dict[str, Tensor]:
        """Accumulate the gradients of this rank's items, and return the sums of their weight, loss and figures.

        Running out of memory redoes them all in smaller passes.
        """
        while True:
            if self.dropped:
                items = [item for item in items if item not in self.dropped]
            self.item_in_pass = None
            try:
                return self._passes(items, factor, next_items, trial)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                # The other ranks then hold half of a sum that this one cannot finish.
                if self.reducing or not self.parallelism.can_redo_a_pass:
                    raise self._does_not_fit() from None
            self._back_off(len(items), trial)  # Outside of `except`, whose traceback holds the pass's tensors.

    def _back_off(self, items: int, trial: bool) -> None:
        """After running out of memory: halve the micro-batch or, at 1, drop the example that does not fit."""
        had_graphs = self.graphs is not None
        self._drop_graphs()
        self._forget_passes()
        devices.release_memory(self.ranks.device)
        if had_graphs:  # Their memory may be all that was missing.
            return
        rows = min(self.micro_batch, items)
        if rows > 1:
            self.micro_batch = even_size(rows // 2, items)
            self.blocks.forget_graphs()
            is_searching = trial and self.runtime.micro_batch == "auto"
            if not is_searching:
                self._warn(f"out of memory, so the micro-batch is now {self.micro_batch}. The batch stays the same.")
        elif self.feed.uneven and self.item_in_pass is not None and not trial:
            self.dropped.add(self.item_in_pass)
            self._warn(f"example {self.item_in_pass} does not fit in memory, and is skipped from here on.")
        else:
            raise self._does_not_fit()

    def _passes(
        self, items: Sequence[int], factor: Any, next_items: Sequence[int] | None, trial: bool
    ) -> dict[str, Tensor]:
        if self.feed.uneven and self.micro_batch == 1:  # One by one, so that an item that does not fit is known.
            groups: list[Sequence[int]] = [[item] for item in items]
        else:
            groups = [items] if len(items) else []
        passes = [(group, batch) for group in groups for batch in self.prefetcher.batches(group, self.micro_batch)]
        if next_items:
            self.prefetcher.start(next_items, self.micro_batch)
        # A trial averages no gradients, so it needs no pass to do that in.
        idle_passes = self.parallelism.idle_passes(len(passes), uneven=self.feed.uneven and not trial)

        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.ranks.device))
        for number, (group, batch) in enumerate(passes, 1):
            self.item_in_pass = group[0]
            last = number == len(passes) and not idle_passes and not trial
            for name, value in self._pass(batch, factor, last).items():
                sums[name] += value
        for _ in range(idle_passes):
            with self.blocks.eagerly():
                for name in self._pass(Batch.idle(), 0.0, last=not trial):
                    sums[name] += 0  # A rank without data must sum the same figures as the others.
        sums["weight"].fill_(self.feed.weight(items))
        return sums

    def _pass(self, batch: Batch, factor: Any, last: bool) -> dict[str, Tensor]:
        """A forward and a backward pass of the loss times `factor`. Returns the loss and the objective's figures."""
        with ExitStack() as stack:
            if not last:
                stack.enter_context(self.parallelism.holding_gradients())
            if not self.feed.shape_steps:
                stack.enter_context(devices.varying_shapes())
            with autocast(self.ranks.device, self.precision):
                loss, figures = self.parallelism.forward(batch.to(self.ranks.device))
            self.reducing = last and self.parallelism.reduces_in_last_pass
            (loss * factor).backward()
            self.reducing = False
        return {"loss": loss.detach()} | {name: figures[name].detach() for name in sorted(figures)}

    def _drop_graphs(self) -> None:
        if self.graphs:
            self.graphs.restore()
            self.graphs = None

    def _forget_passes(self) -> None:
        self.optimizer.zero_grad()
        self.model.statistics()

    def _warn(self, message: str) -> None:
        """A warning from whichever rank it concerns. `console.warn` would print only the leader's."""
        place = f"rank {self.ranks.rank}: " if self.ranks.size > 1 else ""
        print(f"warning: {self.job.name}: {place}{message}", file=sys.stderr, flush=True)

    def _does_not_fit(self) -> DoesNotFit:
        """Build the out-of-memory error, which lists the settings that are left to try."""
        options = []
        if self.micro_batch > 1:
            options.append(f"runtime.micro_batch below {self.micro_batch}")
        if not self.runtime.activation_checkpointing:
            options.append("runtime.activation_checkpointing: true")
        if self.ranks.size > 1 and self.runtime.parallelism != "fsdp":
            options.append("runtime.parallelism: fsdp")
        options.append("more or larger devices")
        return DoesNotFit(f"{self.job.name}: out of memory. To go on, try {', or '.join(options)}.")

    @contextmanager
    def _explaining_a_model_too_large(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            problem = "the model and its optimiser do not fit in a device's memory"
            raise DoesNotFit(f"{self.job.name}: {problem}. {self.parallelism.if_too_large}.") from None


def even_size(limit: int, share: int) -> int:
    """Return a micro-batch size up to `limit`, for a rank that has `share` sequences per step.

    A size that divides the share leaves no short last pass, which would be slower and need graphs of its own. That is
    worth a smaller size, but not one of half or less.
    """
    largest = max(1, min(limit, share))
    for size in range(largest, largest // 2, -1):
        if share % size == 0:
            return size
    return largest
