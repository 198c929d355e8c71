"""`lehr gpu-check`: do this machine's fast paths train as a plain CPU does, and how fast? It needs no network."""

import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lehr.data.stream import Mixture, Windows
from lehr.errors import LehrError
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.params.optimizer import OptimizerSettings
from lehr.params.runtime import Runtime
from lehr.params.schedule import Curve
from lehr.train import meter
from lehr.train.feed import MixtureFeed
from lehr.train.job import Job
from lehr.train.precision import autocast, choose_precision, has_bf16
from lehr.train.ranks import Ranks
from lehr.train.stepper import Stepper

GPT2 = Shape(layers=12, width=768, heads=12, feed_forward=2048, context=1024, tied_embeddings=True)
_SMALL = {"layers": 2, "width": 64, "heads": 4, "kv_heads": 2, "context": 64}
_CHECK_STEPS, _TIMED_STEPS = 6, 10
_PATHS: dict[str, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "fp32": ({"precision": "fp32"}, {}, {}),
    "bf16": ({"precision": "bf16"}, {}, {}),
    "fp16 with a loss scaler": ({"precision": "fp16"}, {}, {}),
    "AdamW with clipping": ({}, {}, {"name": "adamw", "clip": 1}),
    "activation checkpointing": ({"activation_checkpointing": True}, {}, {}),
    "compiled": ({"compile": True}, {}, {}),
    "windowed, spectral and gated linear layers": ({}, {"pattern": "WSL", "layers": 3, "window": 16, "chunk": 16}, {}),
    "experts": ({}, {"experts": 4}, {}),
    "ternary weights": ({}, {"weights": "ternary"}, {}),
}


@dataclass(frozen=True)
class _Repeating:
    """Made-up tokens with a period, so that there is something to learn."""

    vocab_size: int

    def __len__(self) -> int:
        return 1 << 30

    def read(self, start: int, stop: int) -> NDArray[np.integer]:
        return np.arange(start, stop) % 97 * 7919 % self.vocab_size


def check_paths(device: torch.device, compiled: bool = True) -> Iterator[tuple[str, str | None]]:
    """Each path's name, and what is wrong with it if anything: its losses must follow those of fp32 on the CPU."""
    for name, (runtime, shape, optimizer) in _PATHS.items():
        if (name == "bf16" and device.type == "cuda" and not has_bf16(device)) or (name == "compiled" and not compiled):
            continue
        job = (Shape.model_validate(_SMALL | shape), 1001, 8, OptimizerSettings.model_validate(optimizer))
        expected = _losses(_stepper(*job, torch.device("cpu"), compile=False), strict=False)
        try:
            stepper = _stepper(*job, device, **{"compile": False, **runtime})
            # Only the plain transformer promises not to wait: routing, for one, reads each load on the host.
            gap = float((_losses(stepper, strict=device.type == "cuda" and not shape) - expected).abs().max())
            fault = "it fell back to eager" if runtime.get("compile") and not stepper.compiled else None
            yield name, fault or (None if gap < 0.15 else f"its loss is {gap:.3f} away from the CPU's")
        except Exception as error:  # Whatever it is, the other paths are still worth a look.
            yield name, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def measure(
    device: torch.device, shape: Shape, vocab_size: int, sequences: int, micro_batch: int, compiled: bool = True
) -> Iterator[dict[str, Any]]:
    """Tokens a second, utilisation and memory of lehr, and of transformers' Llama of the same shape with AdamW."""
    precision = choose_precision("auto", device)
    peak = meter.peak_flops(device, precision)

    def ours() -> Callable[[int], object]:
        stepper = _stepper(
            shape, vocab_size, sequences, OptimizerSettings(), device, compile=compiled, micro_batch=micro_batch
        )
        return lambda step: stepper.step(step, 0.1, 0)

    sides = {"lehr, with Muon": ours}
    if find_spec("transformers"):
        sides["transformers' Llama, with AdamW"] = lambda: _llama(
            device, shape, vocab_size, sequences, micro_batch, compiled
        )
    for name, build in sides.items():
        try:
            seconds = _seconds_a_step(build(), device)
        except torch.OutOfMemoryError:
            raise LehrError(f"{name} does not fit {micro_batch} sequences. Try a lower --micro-batch.") from None
        speed = sequences * shape.context / seconds
        utilisation = speed * shape.flops_per_token(vocab_size) / peak
        yield {"side": name, "tokens_per_second": speed, "mfu": utilisation, "memory": meter.peak_memory(device)}
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)


def report(micro_batch: int | None) -> Iterator[str]:
    """The command's lines. It raises at the end if a path failed."""
    if not torch.cuda.is_available():
        raise LehrError(f"torch {torch.__version__} sees no NVIDIA GPU.")
    device, failed = torch.device("cuda", 0), 0
    yield f"{meter.device_name(device)}, torch {torch.__version__}, {choose_precision('auto', device)}"
    for name, fault in check_paths(device):
        failed += fault is not None
        yield f"{'FAILED' if fault else 'ok':6}  {name}{f': {fault}' if fault else ''}"
    # The Llama's logits take about 0.7 GB a sequence.
    rows = micro_batch or (32 if torch.cuda.get_device_properties(device).total_memory > 60e9 else 4)
    yield f"124M parameters, compiled, context {GPT2.context}, 8 passes of {rows} sequences a step:"
    for side in measure(device, GPT2, 50_257, 8 * rows, rows):
        figures = (
            f"{side['tokens_per_second']:>10,.0f} tokens/s  {side['mfu']:5.1%} MFU  {side['memory'] / 2**30:5.1f} GiB"
        )
        yield f"{figures}  {side['side']}"
    if not find_spec("transformers"):
        yield "Install lehr's `hf` extra to see transformers' Llama beside it."
    if failed:
        raise LehrError(f"{failed} of the paths failed.")


def _feed(shape: Shape, vocab_size: int, sequences: int) -> MixtureFeed:
    windows = Windows("made-up", [_Repeating(vocab_size)], shape.context, 0, None)
    return MixtureFeed({"made-up": windows}, Mixture({"made-up": 1}, 0), sequences, shape.context)


def _stepper(
    shape: Shape, vocab_size: int, sequences: int, optimizer: OptimizerSettings, device: torch.device, **runtime: Any
) -> Stepper:
    torch.manual_seed(0)
    model, feed = Transformer(shape, vocab_size), _feed(shape, vocab_size, sequences)
    job = Job("gpu-check", model, feed, optimizer, Curve(steps=1000, warmup=0), None)
    stepper = Stepper(job, Runtime.model_validate(runtime), Ranks(device=device))
    stepper.prepare(0, 0)
    return stepper


def _losses(stepper: Stepper, strict: bool) -> torch.Tensor:
    """With `strict`, a step that makes the host wait for the device is an error."""
    losses = [stepper.step(0, 0.3, 0)["loss"]]
    if strict:
        torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [stepper.step(step, 0.3, 0)["loss"] for step in range(1, _CHECK_STEPS)]
    finally:
        if strict:
            torch.cuda.set_sync_debug_mode("default")
    return torch.stack(losses).cpu()


def _llama(
    device: torch.device, shape: Shape, vocab_size: int, sequences: int, micro_batch: int, compiled: bool
) -> Callable[[int], object]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": shape.width, "intermediate_size": shape.hidden, "vocab_size": vocab_size}
    counts = {"num_hidden_layers": shape.layers, "num_attention_heads": shape.query_heads}
    config = LlamaConfig.from_dict(sizes | counts | {"tie_word_embeddings": shape.tied_embeddings, "use_cache": False})
    model: Any = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-4, fused=True)
    forward, feed = torch.compile(model) if compiled else model, _feed(shape, vocab_size, sequences)

    def step(number: int) -> None:
        for batch in feed.batches(feed.items(number), micro_batch):
            ids = batch.to(device).inputs
            with autocast(device, choose_precision("auto", device)):
                loss = forward(input_ids=ids, labels=ids).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _seconds_a_step(step: Callable[[int], object], device: torch.device) -> float:
    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    for number in range(2):
        step(number)
    started = clock()
    for number in range(2, 2 + _TIMED_STEPS):
        step(number)
    return (clock() - started) / _TIMED_STEPS
