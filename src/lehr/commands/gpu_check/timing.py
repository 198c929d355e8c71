"""The speed of a preset's model, or of transformers' Llama in its shape, found in seconds however long a step is."""

import math
import re
import time
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, supported_activities

from lehr.commands.gpu_check.paths import SyntheticFeed, llama
from lehr.commands.gpu_check.processes import Options, Result
from lehr.commands.init import presets
from lehr.errors import is_out_of_memory
from lehr.model.devices import device_name, peak_flops, peak_memory, synchronize, total_memory
from lehr.model.language_model import Batch
from lehr.model.profiles import profile_of
from lehr.model.transformer import Transformer
from lehr.params.load import load_params
from lehr.params.model import Shape
from lehr.params.optimizer import LearningRateCurve, OptimizerSettings
from lehr.params.scaled_recipe import batch_tokens
from lehr.train.job import Job
from lehr.train.ranks import Ranks
from lehr.train.step import DoesNotFit, Stepper

H100_GOALS = {"gpt2": 0.45, "multilingual": 0.5, "hybrid": 0.25, "ternary": 0.15}
"""The utilisation that lehr aims for."""

_HUB_VOCAB_SIZES = {"openai-community/gpt2": 50_257}  # The Hub is not asked.
_SMALL_SHAPE = {"width": 32, "heads": 2, "feed_forward": 64, "context": 32, "modes": 8, "chunk": 8}
_MOST_STEPS = 50
_RATE = 0.1  # Of the peak learning rate, as in a warm-up.
_FEWEST_BYTES_A_PARAMETER = 12  # A float weight, its gradient and one moment.
_PROFILED_PASSES = 2
_KEPT_KERNELS = 30
_LONGEST_NAME = 200  # Some kernels' names are templates of thousands of letters.


class Timing:
    """Times the steps of a preset's first run, with its optimiser, batch and runtime. `llama` takes those of `gpt2`."""

    def __init__(self, part: str, device: torch.device, options: Options) -> None:
        self.device = device
        self.is_llama = part == "llama"
        params = load_params(presets()["gpt2" if self.is_llama else part])
        run = next(iter(params.runs.values()))
        tokenizer = params.tokenizers[run.tokenizer or next(iter(params.tokenizers))]
        self.vocab_size = _HUB_VOCAB_SIZES[tokenizer.origin] if tokenizer.origin else tokenizer.asked_size()
        self.shape = run.model
        self.optimizer = OptimizerSettings(name="adamw", lr=1e-4) if self.is_llama else run.optimizer

        if isinstance(run.tokens, str):  # Tokens per parameter, such as 20x.
            parameters = profile_of(self.shape, self.vocab_size).parameters
            self.tokens = round(float(run.tokens.removesuffix("x")) * parameters)
        else:
            self.tokens = run.tokens
        batch = run.batch_tokens
        if run.recipe == "scaled" and "batch_tokens" not in run.model_fields_set:
            batch = batch_tokens(self.tokens, self.shape.context)
        self.sequences = batch // self.shape.context

        changes = {"micro_batch": options.micro_batch or run.runtime.micro_batch}
        changes["compile"] = options.compile and run.runtime.compile
        self.runtime = run.runtime.model_copy(update=changes)
        self.goal = H100_GOALS.get(part) if re.search(r"\bH100\b", device_name(device)) else None
        self.seconds = 1.5
        """About how long each measurement lasts."""
        if options.small:  # The same kinds of layer, at a size that takes no time.
            self.shape = Shape.model_validate(run.model.chosen() | _SMALL_SHAPE | {"layers": len(run.model.pattern)})
            self.vocab_size = min(self.vocab_size, 301)
            self.sequences, self.tokens, self.seconds, self.goal = 4, 0, 0.02, None
        self.step = 0
        self.timed = False

    def speed(self) -> Result:
        """Give the figures of a step, unless the model does not fit the device."""
        if self.is_llama and not find_spec("transformers"):
            return Result("skipped", "transformers is not installed")
        memory = total_memory(self.device)
        too_large = Result("too large", f"it does not fit in {memory / 2**30:.1f} GiB")
        least_memory = _FEWEST_BYTES_A_PARAMETER * profile_of(self.shape, self.vocab_size).parameters
        if self.shape.weights == "float" and least_memory > memory:  # Apple's GPU would swap for minutes first.
            return too_large
        try:
            figures = self._measure(self._job())
        except Exception as error:
            if isinstance(error, DoesNotFit) or is_out_of_memory(error):
                return too_large
            raise
        self.timed = True
        columns = [
            f"{figures['tokens_per_second']:9,.0f} tokens/s",
            f"{figures['mfu']:5.1%} MFU" + (f" (goal {self.goal:.0%})" if self.goal else ""),
            f"{figures['memory'] / 2**30:4.1f} GiB",
            f"micro-batch {figures['micro_batch']}",
            f"compiled in {figures['compile_seconds']:.0f} s" if figures["compiled"] else "eager",
        ]
        return Result("ok", "  ".join(columns), figures)

    def profile(self) -> Result:
        """Profile a short step. torch sees kernels only on CUDA, and elsewhere each operator's time on the host."""
        if not self.timed:
            return Result("skipped", "there is no timing to explain")
        sees_kernels = self.device.type == "cuda" and ProfilerActivity.CUDA in supported_activities()
        step_seconds = self._cut_to(_PROFILED_PASSES)
        with profile(activities=[ProfilerActivity.CUDA if sees_kernels else ProfilerActivity.CPU]) as profiler:
            self._run(1)

        place = DeviceType.CUDA if sees_kernels else DeviceType.CPU
        kernels: list[dict[str, Any]] = []
        for event in profiler.key_averages():
            if event.device_type == place and not event.is_user_annotation:  # That spans kernels, counted already.
                seconds = (event.self_device_time_total if sees_kernels else event.self_cpu_time_total) / 1e6
                kernels.append({"name": event.key[:_LONGEST_NAME], "calls": event.count, "seconds": seconds})
        busy_seconds = sum(kernel["seconds"] for kernel in kernels)
        if not busy_seconds:
            return Result("failed", "the profiler recorded nothing. CUPTI may be missing, or closed to this user")
        kernels.sort(key=lambda kernel: -kernel["seconds"])
        figures = {
            "clock": "device" if sees_kernels else "host",
            "most_passes": _PROFILED_PASSES,
            "step_seconds": step_seconds,
            "busy_seconds": busy_seconds,
            "calls": sum(kernel["calls"] for kernel in kernels),
            "kernels": kernels[:_KEPT_KERNELS],
        }
        costliest = f"{kernels[0]['seconds'] / busy_seconds:.0%} of their time is in {kernels[0]['name'][:60]}"
        return Result("ok", f"{figures['calls']:,} calls; {costliest}", figures)

    def _job(self) -> Job:
        torch.manual_seed(0)
        model = (llama if self.is_llama else Transformer)(self.shape, self.vocab_size)
        self.feed = SyntheticFeed(self.shape.context, self.vocab_size, self.sequences, period=self.vocab_size)
        self.feed.passes = 2  # The second is the first that runs beside the gradients, and so takes the most memory.
        job = Job("gpu-check", model, self.feed, self.optimizer, LearningRateCurve(steps=1000, warmup=0), identity=None)
        if self.is_llama:
            job.objective = _transformers_loss
        return job

    def _measure(self, job: Job) -> dict[str, Any]:
        model: Any = job.model
        self.stepper = stepper = Stepper(job, self.runtime, Ranks(device=self.device))
        started = time.perf_counter()
        stepper.prepare(0, self.tokens)
        if self.is_llama and stepper.compiled:  # The stepper compiles only the blocks.
            model.inner.loss_function = torch.compile(model.inner.loss_function, dynamic=False)
        self._run(1)  # Whatever is compiled at its first use.
        compile_seconds = time.perf_counter() - started
        if self.device.type == "cuda":  # The search for a micro-batch has filled the GPU.
            torch.cuda.reset_peak_memory_stats(self.device)

        micro_batch = None
        while micro_batch != min(stepper.micro_batch, self.sequences):  # Again, if it backs off under the clock.
            micro_batch = min(stepper.micro_batch, self.sequences)
            step_seconds, method = self.whole_step(self.sequences / micro_batch)

        speed = self.sequences * self.shape.context / step_seconds
        # A token may have taken fewer passes through the experts than it could.
        flops_per_token = model.flops_taken({name: float(value) for name, value in self.statistics.items()})
        peak = self.runtime.peak_flops or peak_flops(self.device, stepper.precision)
        return {
            "tokens_per_second": speed,
            "mfu": speed * flops_per_token / peak,
            "mfu_goal": self.goal,
            "memory": peak_memory(self.device),
            "micro_batch": micro_batch,
            "compiled": stepper.compiled,
            "compile_seconds": compile_seconds,
            "precision": stepper.precision,
            "step_seconds": step_seconds,
            "method": method,
            "sequences": self.sequences,
            "context": self.shape.context,
            "parameters": model.sizes()["parameters"],
            "flops_per_token": flops_per_token,
            "peak_flops": peak,
        }

    def whole_step(self, passes: float) -> tuple[float, str]:
        """Return the seconds of a step of so many passes, and how they were found."""
        short_step = self._mean_step(1)
        affordable = max(2, int(self.seconds / short_step))
        if passes <= affordable:
            return self._mean_step(math.ceil(passes)), "whole steps"
        # A step is its passes and one update, so two lengths tell the two apart.
        long_step = self._mean_step(affordable)
        a_pass = (long_step - short_step) / (affordable - 1)
        if a_pass <= 0:
            return long_step * passes / affordable, f"scaled from steps of {affordable} passes, as the clock was noisy"
        return short_step + (passes - 1) * a_pass, f"extrapolated from steps of 1 and {affordable} passes"

    def _mean_step(self, passes: int) -> float:
        self._cut_to(passes)
        steps = min(_MOST_STEPS, math.ceil(self.seconds / self._run(1)))
        return self._run(steps) / steps

    def _cut_to(self, passes: int) -> float:
        """Serve so many passes a step from now on. Return the seconds of a step that warms that up."""
        self.feed.passes = passes
        self.step += 1  # The batches that were read ahead have the old number of passes.
        return self._run(1)

    def _run(self, steps: int) -> float:
        """Take some steps, and return their seconds. The host waits for the device only before and after."""
        synchronize(self.device)
        started = time.perf_counter()
        for _ in range(steps):
            self.statistics = self.stepper.step(self.step, _RATE, 0)
            self.step += 1
        synchronize(self.device)
        return time.perf_counter() - started


def _transformers_loss(model: Any, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss as transformers computes it, from all logits at once. That is the yardstick, and not lehr's kernel."""
    return model.inner(input_ids=batch.inputs, labels=batch.inputs).loss * batch.inputs.numel(), {}
