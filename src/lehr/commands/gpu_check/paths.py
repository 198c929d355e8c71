"""Each way of training, scoring and generating, on a tiny model, against fp32 on the CPU.

Run as a program, this module is one of the two ranks of `check_two_ranks`.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lehr.commands.gpu_check.processes import Result
from lehr.data.sft.examples import Example
from lehr.data.tokens.stream import Mixture, Windows
from lehr.data.tokens.tokenizer import Tokenizer, save_bytes_tokenizer
from lehr.evaluate.scorer import score_text
from lehr.inference.generate import generate
from lehr.model.kernels.cuda_graphs import noting_host_waits
from lehr.model.language_model import Batch, LanguageModel
from lehr.model.lora import Lora, add_adapters
from lehr.model.loss import IGNORE
from lehr.model.ternary import trits
from lehr.model.ternary.layers import Ternary, choose_backend
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.params.optimizer import LearningRateCurve, OptimizerSettings
from lehr.params.runtime import Runtime
from lehr.pipeline.nodes import loopback_interface
from lehr.train.job import Job
from lehr.train.loaders.feed import Feed, MixtureFeed
from lehr.train.loaders.pairs_feed import PairsFeed, packed_width
from lehr.train.optim.fine_tuning import adapter_optimizer
from lehr.train.precision import allow_tf32, has_bf16
from lehr.train.ranks import Ranks, join
from lehr.train.step import Stepper

CPU = torch.device("cpu")
_SHAPE = {"layers": 2, "width": 64, "heads": 2, "context": 32, "window": 8, "chunk": 16, "modes": 16}
_EVERY_MIXER = {"pattern": "AWSL", "layers": 4, "heads": 4, "kv_heads": 2}
_VOCAB_SIZE = 301  # Odd, as GPT-2's is, so that the head is padded.
_PERIOD = 97
_SEQUENCES = 4
_STEPS = 4
_RATE = 0.3  # Of the peak learning rate.
_ROWS_THAT_FIT = 2  # In the check of the back-off.

# How far a path may stray from the CPU. Rounding to bf16 on a CPU stays well under each.
_TOKEN_GAP = 0.1  # Nats, in the mean over the first batch's tokens. A few tokens may go to another expert.
_GRADIENT_GAP = 0.1  # A share of the first step's gradient norm.
_LOSS_GAP = 0.15  # Nats, at any step.
_SCORE_GAP = 0.01  # A share of the bits per byte.
_LOGIT_GAP = 0.1


@dataclass(frozen=True)
class Case:
    """A way to train: what it changes of the defaults."""

    runtime: dict[str, Any] = field(default_factory=dict)
    shape: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    vocab_size: int = _VOCAB_SIZE
    packed: bool = False
    lora: bool = False
    transformers: bool = False
    runs_out_of_memory: bool = False
    may_wait: bool = False
    """Whether a step may make the host wait for the GPU. Routing, for one, reads each expert's load."""


_ADAMW = {"name": "adamw", "clip": 1}
_TERNARY = {"weights": "ternary"}
_QUICK_VOTES = {"threshold": 12}  # At the default, no weight would move in so few steps.
CASES = {
    "fp32": Case({"precision": "fp32"}),
    "bf16": Case({"precision": "bf16"}),
    "fp16 with a loss scaler": Case({"precision": "fp16"}),
    "AdamW with clipping": Case(optimizer=_ADAMW),
    "a large vocabulary": Case(vocab_size=70_001),  # Its loss takes a Triton kernel.
    "activation checkpointing": Case({"activation_checkpointing": True}),
    "grouped-query attention": Case(shape={"heads": 4, "kv_heads": 2}),
    "windowed attention": Case(shape={"pattern": "W", "kv_heads": 1}),
    "spectral and gated linear layers": Case(shape={"pattern": "SL"}),
    "packed examples": Case(shape={"pattern": "AW", "kv_heads": 1}, packed=True),
    "experts": Case(shape={"experts": 4}, may_wait=True),
    "experts with passes": Case(shape={"experts": 4, "expert_passes": 3}, may_wait=True),
    "ternary weights": Case(shape=_TERNARY, optimizer=_QUICK_VOTES | {"backend": "torch"}),
    "ternary weights, with Triton": Case(shape=_TERNARY, optimizer=_QUICK_VOTES | {"backend": "triton"}),
    "ternary experts and a codebook": Case(shape=_TERNARY | {"experts": 4, "codebook": 16}, may_wait=True),
    "backing off when out of memory": Case(runs_out_of_memory=True),
    "LoRA": Case(optimizer=_ADAMW | {"lr": 0.05}, packed=True, lora=True, may_wait=True),
    "a transformers model": Case(optimizer=_ADAMW, packed=True, transformers=True, may_wait=True),
    "compiled": Case({"compile": True}),
    "compiled, with checkpointing": Case({"compile": True, "activation_checkpointing": True}),
}


def checks(device: torch.device, compiled: bool) -> dict[str, Callable[[], Result]]:
    """Return the checks that compile, or all the others."""
    chosen: dict[str, Callable[[], Result]] = {}
    for name, case in CASES.items():
        if case.runtime.get("compile", False) == compiled:
            chosen[name] = partial(check_training, case, Ranks(device=device))
    if not compiled:
        chosen["scoring"] = partial(check_scoring, device)
        chosen["generation"] = partial(check_generation, device, _EVERY_MIXER)
        chosen["generation, with ternary weights"] = partial(check_generation, device, _TERNARY)  # Its own kernel.
    return chosen


@dataclass(frozen=True)
class _Trace:
    """What a short run showed."""

    token_losses: Tensor
    """Of the first batch, before any update."""
    gradient_norm: float
    """Of the first step."""
    losses: Tensor
    waits: list[str]
    """Where the host waited for the GPU, after the first step."""
    stepper: Stepper


def check_training(case: Case, ranks: Ranks) -> Result:
    """A few steps must follow the CPU's, and must really take the path that they name."""
    obstacle = _obstacle(case, ranks.device)
    if obstacle:
        return Result("skipped", obstacle)
    plain = replace(case, runtime={}, optimizer=case.optimizer | {"backend": "torch"}, runs_out_of_memory=False)
    expected = _train(plain, Ranks(device=CPU))
    found = _train(case, ranks)

    token_gap = float((found.token_losses - expected.token_losses).abs().mean())
    gradient_gap = abs(found.gradient_norm / expected.gradient_norm - 1)
    loss_gap = float((found.losses - expected.losses).abs().max())
    faults = []
    if not token_gap < _TOKEN_GAP:  # Written so that NaN fails.
        faults.append(f"a token's loss is {token_gap:.3f} away from the CPU's")
    if not gradient_gap < _GRADIENT_GAP:
        faults.append(f"its gradient's norm is {gradient_gap:.0%} away from the CPU's")
    if not loss_gap < _LOSS_GAP:
        faults.append(f"its loss is {loss_gap:.3f} away from the CPU's")
    if found.waits and not case.may_wait:
        faults.append(f"the host waits for the GPU at {found.waits[0]}")
    if case.runtime.get("compile") and not found.stepper.compiled:
        faults.append("it fell back to eager")
    if case.runs_out_of_memory and found.stepper.micro_batch > _ROWS_THAT_FIT:
        faults.append(f"the micro-batch stayed at {found.stepper.micro_batch}")
    figures = {
        "precision": found.stepper.precision,
        "token_gap": token_gap,
        "gradient_gap": gradient_gap,
        "loss_gap": loss_gap,
    }
    if ranks.device.type == "cuda":
        figures["host_waits_a_step"] = len(found.waits) / (_STEPS - 1)
        figures["host_waits_at"] = sorted(set(found.waits))
    summary = f"the loss is within {loss_gap:.4f} of the CPU's"
    return Result("failed" if faults else "ok", "; ".join(faults) or summary, figures)


def check_two_ranks(parallelism: str, device: torch.device, scratch: Path) -> Result:
    """`check_training` on two devices, under torchrun."""
    if device.type == "mps" or (device.type == "cuda" and torch.cuda.device_count() < 2):
        return Result("skipped", "it needs two GPUs")
    if device.index is not None:
        return Result("skipped", "it needs two GPUs, and --device names one")
    if interface := loopback_interface():  # The machine's own name may not resolve.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    answer = scratch / f"{parallelism}.json"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    rank = ["-m", __name__, parallelism, "cpu" if device.type == "cpu" else "gpu", str(answer)]
    subprocess.run([*torchrun, "--nproc-per-node=2", *rank], check=True)
    return Result(**json.loads(answer.read_text()))


def _check_as_rank(parallelism: str, accelerator: str, answer: str) -> None:
    # Two passes a rank, so that gradients are both accumulated and reduced. Waits inside torch's DDP are not lehr's.
    case = Case({"parallelism": parallelism, "micro_batch": 1}, may_wait=True)
    with join(threads=1, accelerator=accelerator) as ranks:
        result = check_training(case, ranks)
        if ranks.leader:
            Path(answer).write_text(json.dumps(asdict(result)))


def check_scoring(device: torch.device) -> Result:
    """Bits per byte of texts that are shorter and longer than the context."""
    with tempfile.TemporaryDirectory() as folder:
        save_bytes_tokenizer(Path(folder))
        tokenizer = Tokenizer(Path(folder))
    texts = ["A lehr is the oven in which glass cools slowly. " * repeats for repeats in (1, 2, 5)]
    model = _model(Case(shape=_EVERY_MIXER)).eval()
    expected = score_text(model, tokenizer, texts, Ranks(device=CPU))["bpb"]
    allow_tf32(device, "auto")  # As the stage that scores does.
    found = score_text(model.to(device), tokenizer, texts, Ranks(device=device))["bpb"]
    summary = f"{found:.4f} bits per byte, and {expected:.4f} on the CPU"
    close = abs(found / expected - 1) < _SCORE_GAP
    return Result("ok" if close else "failed", summary, {"bpb": found, "cpu_bpb": expected})


@torch.no_grad()
def check_generation(device: torch.device, shape: dict[str, Any]) -> Result:
    """Each greedy token, made with the cache, must be about the likeliest in one whole pass on the CPU.

    Comparing two generated texts would not do, as they part for good at the first near tie.
    """
    case, prompt = Case(shape=shape), list(range(1, 13))  # With what follows, it fits the context.
    generated = list(generate(_model(case).eval().to(device), prompt, max_tokens=16))
    ids = torch.tensor([prompt + generated[:-1]])
    logits = _model(case).eval().logits(ids)[0, len(prompt) - 1 :]
    chosen = logits.gather(1, torch.tensor(generated)[:, None])[:, 0]
    gap = float((logits.amax(1) - chosen).max())
    summary = f"its tokens are within {gap:.4f} of the CPU's likeliest"
    return Result("ok" if gap < _LOGIT_GAP else "failed", summary, {"logit_gap": gap})


def _obstacle(case: Case, device: torch.device) -> str | None:
    if case.runtime.get("precision") == "bf16" and device.type != "cpu" and not has_bf16(device):
        return "this GPU has no bf16"
    if case.transformers and not find_spec("transformers"):
        return "transformers is not installed"
    if case.optimizer.get("backend") == "triton" and choose_backend("auto", device) != "triton":
        return "Triton is not installed, or does not run on this device"
    return None


def _train(case: Case, ranks: Ranks) -> _Trace:
    job = _job(case)
    if case.runs_out_of_memory:
        job.model.register_forward_pre_hook(_exhaust_memory)
    stepper = Stepper(job, Runtime.model_validate({"compile": False} | case.runtime), ranks)
    stepper.prepare(0, 0)

    token_losses = []
    with stepper.scoring() as model:
        for batch in job.feed.batches(job.feed.items(0), _ROWS_THAT_FIT):
            every_position = model(batch.to(ranks.device), per_token=True).cpu()
            token_losses.append(every_position[batch.targets != IGNORE])

    first = stepper.step(0, _RATE, 0)  # It may wait, to set kernels up.
    with noting_host_waits(ranks.device) as waits:
        later = [stepper.step(step, _RATE, 0) for step in range(1, _STEPS)]
    losses = torch.stack([figures["loss"] for figures in (first, *later)]).cpu()
    stepper.finish(None)
    return _Trace(torch.cat(token_losses), float(first["grad_norm"]), losses, waits, stepper)


def _job(case: Case) -> Job:
    model = _model(case)
    feed: Feed = SyntheticFeed(model.context, _VOCAB_SIZE, _SEQUENCES)
    if case.packed:
        batch = 4 * _SEQUENCES
        examples = list(_examples(batch * _STEPS, model.context // 2))
        feed = PairsFeed(examples, epochs=1, batch=batch, seed=0, packed=packed_width(model))
    optimizer = OptimizerSettings.model_validate(case.optimizer)
    job = Job("gpu-check", model, feed, optimizer, LearningRateCurve(steps=_STEPS, warmup=0), identity=None)
    if case.lora:
        add_adapters(model, Lora(rank=4, alpha=8))
        job.build_optimizer = adapter_optimizer(_STEPS)
    return job


@dataclass(frozen=True)
class _PeriodicShard:
    """Tokens that need no file. They have a period, so that there is something to learn."""

    vocab_size: int
    period: int

    def __len__(self) -> int:
        return 1 << 30

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) % self.period * 7919 % self.vocab_size


class SyntheticFeed(MixtureFeed):
    """Batches of periodic tokens."""

    passes: int | None = None
    """Serve only so many passes of each batch. A timing thus gets the run's micro-batch, and still has short steps."""

    def __init__(self, context: int, vocab_size: int, sequences: int, period: int = _PERIOD) -> None:
        windows = Windows("synthetic", [_PeriodicShard(vocab_size, period)], context, 0, None)
        super().__init__({"synthetic": windows}, Mixture({"synthetic": 1}, 0), sequences, context)

    def batches(self, items: Sequence[int], micro_batch: int) -> Iterable[Batch]:
        """Yield the first `passes` micro-batches."""
        return islice(super().batches(items, micro_batch), self.passes)


def _examples(count: int, longest: int) -> Iterator[Example]:
    """Cut examples of many lengths from periodic tokens. The second half of each carries loss."""
    generator, tokens = np.random.default_rng(0), _PeriodicShard(_VOCAB_SIZE, _PERIOD)
    for _ in range(count):
        start, length = int(generator.integers(_PERIOD)), int(generator.integers(4, longest))
        yield Example.of(tokens.read(start, start + length), np.arange(length) >= length // 2)


def llama(shape: Shape, vocab_size: int) -> LanguageModel:
    """Build transformers' Llama in the shape of one of lehr's models."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from lehr.model.hf import Pretrained

    settings = {
        "vocab_size": vocab_size,
        "hidden_size": shape.width,
        "intermediate_size": shape.hidden,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.query_heads,
        "num_key_value_heads": shape.key_heads,
        "max_position_embeddings": shape.context,
        "tie_word_embeddings": shape.tied_embeddings,
        "use_cache": False,
    }
    return Pretrained(LlamaForCausalLM(LlamaConfig.from_dict(settings)))


@torch.no_grad()
def _model(case: Case) -> LanguageModel:
    """A model in which every part bears on the loss. A new one's blocks add nothing, which would hide their faults."""
    torch.manual_seed(0)
    model = (llama if case.transformers else Transformer)(Shape.model_validate(_SHAPE | case.shape), case.vocab_size)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
        elif isinstance(module, Ternary):
            module.packed.copy_(trits.pack(torch.randint(-1, 2, tuple(module.shape), dtype=torch.int8)))
    return model


def _exhaust_memory(model: nn.Module, arguments: tuple[Batch, ...]) -> None:
    """Draw the allocator's own error from a large pass, without taking memory that the other parts are using."""
    inputs = arguments[0].inputs
    if len(inputs) > _ROWS_THAT_FIT:
        torch.empty(1 << 50, dtype=torch.uint8, device=inputs.device)


if __name__ == "__main__":
    _check_as_rank(*sys.argv[1:])
