"""lehr's architectures side by side. Each command prints a Markdown table.

ternary   both voting rules and the float model, on Tiny Shakespeare's bytes
novels    the hybrid and the experts against the dense transformer, at equal parameters and tokens
timing    training speed of the hybrid and the transformer, at a short and a long context
"""

import gzip
import json
import math
import statistics
import time

import torch
from common import header, parser, row
from tokenizers import ByteLevelBPETokenizer

from lehr.model.language_model import Batch
from lehr.model.profiles import profile_of
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.params.optimizer import OptimizerSettings, Schedule
from lehr.train.optim.optimizers import build_optimizer
from lehr.train.ranks import tune_cpu

RATES = OptimizerSettings(lr=0.02, embedding_lr=0.2, head_lr=0.006, vector_lr=0.004, betas=(0.8, 0.95))


def step(model, optimizer, windows, multiplier=1.0):
    loss = model(Batch(windows[:, :-1], windows[:, 1:])) / windows[:, 1:].numel()
    loss.backward()
    optimizer.step(multiplier, loss.detach())


def train(shape, vocab_size, settings, schedule, ids, steps, rows, seed):
    """A model and its optimiser after training. Models with one seed see the same random windows."""
    torch.manual_seed(seed)
    model = Transformer(shape, vocab_size)
    optimizer = build_optimizer(model, settings, torch.float32)
    curve, generator = schedule.curve(steps, rows * shape.context), torch.Generator().manual_seed(seed)
    windows = ids.unfold(0, shape.context + 1, 1)
    for index in range(steps):
        picks = torch.randint(len(windows), (rows,), generator=generator)
        step(model, optimizer, windows[picks], curve.multiplier(index))
    return model.eval(), optimizer


@torch.no_grad()
def bits(model, ids):
    """The cost of every token but the first, in windows that do not overlap."""
    inputs, targets, rows = ids[:-1].split(model.context), ids[1:].split(model.context), 4096 // model.context
    batches = (Batch.padded(inputs[at : at + rows], targets[at : at + rows]) for at in range(0, len(inputs), rows))
    return sum(model(batch, per_token=True).double().sum().item() for batch in batches) / math.log(2)


def ternary(options):
    ids = torch.tensor(list(next((options.data / "tinyshakespeare").glob("*.txt")).read_bytes()))
    cut = len(ids) * 9 // 10
    pairs = torch.bincount(ids[: cut - 1] * 256 + ids[1:cut], minlength=256**2).view(256, 256) + 0.01
    bigram = -(pairs / pairs.sum(1, keepdim=True))[ids[cut - 1 : -1], ids[cut:]].log2().mean()
    header("model", "parameters", "bits per byte", "bits a weight, model", "bits a weight, training")
    row("bigram table", "", f"{bigram:.3f}", "", "")
    trials = {
        "ternary, scaled votes": ("ternary", {}),
        "ternary, sign votes": ("ternary", {"votes": "sign"}),
        "float, Muon": ("float", {}),
    }
    for name, (weights, settings) in trials.items():
        shape = Shape(layers=2, width=128, context=64, weights=weights)
        settings = OptimizerSettings(**settings)
        model, optimizer = train(shape, 256, settings, Schedule(), ids[:cut], options.steps, 32, options.seed)
        count = profile_of(shape, 256).parameters
        kept, extra = (8 * sum(t.nbytes for t in s.values()) / count for s in (model.state_dict(), optimizer.state()))
        score = bits(model, ids[cut - 1 :]) / (len(ids) - cut)
        row(name, f"{count:,}", f"{score:.3f}", f"{kept:.2f}", f"{kept + extra:.2f}")


def matched(shape, **changes):
    """The shape with changes, and the feed-forward that brings its active parameters nearest to the original's."""
    candidates = (shape.model_copy(update=changes | {"feed_forward": size}) for size in range(2, 8 * shape.width, 2))
    active = profile_of(shape, 1).active_parameters
    return min(candidates, key=lambda each: abs(profile_of(each, 1).active_parameters - active))


def novels(options):
    with gzip.open(options.data / "novels/train.jsonl.gz", "rt", encoding="utf-8") as lines:
        chapters = [json.loads(line)["text"] for line in lines]
    with (options.data / "novels/valid.jsonl").open(encoding="utf-8") as lines:
        held_out = "".join(json.loads(line)["text"] for line in lines)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(chapters[::10], options.vocab_size, show_progress=False)
    ids = torch.cat([torch.tensor(tokenizer.encode(chapter).ids) for chapter in chapters])
    valid, vocab_size = torch.tensor(tokenizer.encode("\n" + held_out).ids), tokenizer.get_vocab_size()
    dense = Shape(layers=4, width=options.width, heads=max(2, options.width // 64), context=256)
    shapes = {"transformer": dense, "hybrid": matched(dense, pattern="SSSL"), "experts": matched(dense, experts=8)}
    header("model", "parameters", "active", "tokens", "bits per byte", "against the transformer", "expert load")
    scores = []
    for name, shape in shapes.items():
        model, _ = train(shape, vocab_size, RATES, Schedule(), ids, options.steps, 8, options.seed)
        scores.append(bits(model, valid) / len(held_out.encode()))
        profile = profile_of(shape, vocab_size)
        counts = profile.parameters, profile.active_parameters, options.steps * 8 * shape.context
        load = "{expert_load_min:.2f} to {expert_load_max:.2f}".format(**model.statistics()) if shape.routed else ""
        row(name, *(f"{count:,}" for count in counts), f"{scores[-1]:.3f}", f"{scores[-1] / scores[0] - 1:+.1%}", load)


def timing(options):
    """Whole training steps, each of `long` tokens, in turns so that a busy machine slows all alike."""
    clock, runs = time.process_time if options.cpu_time else time.perf_counter, {}
    for context in (options.short, options.long):
        dense = Shape(layers=4, width=options.width, context=context, modes=256)
        for name, shape in {"transformer": dense, "hybrid": matched(dense, pattern="SSSL")}.items():
            model, windows = Transformer(shape, 256), torch.randint(256, (options.long // context, context + 1))
            runs[name, context] = model, build_optimizer(model, OptimizerSettings(), torch.float32), windows
    seconds = {key: [] for key in runs}
    for _ in range(1 + options.repeats):
        for key, run in runs.items():
            started = clock()
            step(*run)
            seconds[key].append(clock() - started)
    speed = {key: runs[key][2][:, 1:].numel() / statistics.median(times[1:]) for key, times in seconds.items()}
    contexts = options.short, options.long
    header("model", *(f"tokens/s at {context:,}" for context in contexts), "time a token, long over short")
    for name in ("transformer", "hybrid"):
        short, long = (speed[name, context] for context in contexts)
        row(name, f"{short:,.0f}", f"{long:,.0f}", f"{short / long:.2f}")
    row("hybrid over transformer", *(f"{speed['hybrid', c] / speed['transformer', c]:.2f}" for c in contexts), "")


def main():
    defaults = {
        "ternary": {"steps": 500, "seed": 0},
        "novels": {"steps": 1000, "seed": 0, "width": 64, "vocab_size": 1024},
        "timing": {"short": 1024, "long": 16_384, "width": 128, "repeats": 3},
    }
    flags = parser(__doc__)
    flags.add_argument("command", choices=defaults)
    flags.add_argument("--threads", type=int, default=torch.get_num_threads())
    flags.add_argument("--cpu-time", action="store_true", help="for timing: this process's CPU time, not the wall's")
    for name in dict.fromkeys(name for numbers in defaults.values() for name in numbers):
        flags.add_argument(f"--{name.replace('_', '-')}", type=int)
    flags.set_defaults(**defaults[flags.parse_args().command])
    options = flags.parse_args()
    tune_cpu(options.threads)
    globals()[options.command](options)


if __name__ == "__main__":
    main()
