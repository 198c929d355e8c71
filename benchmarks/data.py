"""Reading, splitting and sharding as the text grows. Each command prints a Markdown table.

speed   sharding against bare encode_batch_fast, on the same text with the same tokenizer
growth  time and peak memory at one size and at ten times that; then disk and no-op reruns under the real engines
files   a source of many small files

The text is the novels' paragraphs, drawn at random into distinct documents.
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tokenizers
from common import header, parser, row

from lehr.commands.init import init_project
from lehr.data.corpus.parts import documents, parts
from lehr.data.pieces import Pieces
from lehr.data.tokens.tokenise import write_shards
from lehr.data.tokens.tokenizer import Tokenizer, copy_tokenizer

DATA_STAGES = ["plan", "sources/web", "gates/tokenizers/bpe", "tokenizers/bpe", "shards/bpe/web", "gates/models/tiny"]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def drawn(data, paragraphs_each):
    with gzip.open(data / "novels/train.jsonl.gz", "rt", encoding="utf-8") as lines:
        paragraphs = [each for line in lines for each in json.loads(line)["text"].split("\n") if each.strip()]
    draw = random.Random(0)
    while True:
        yield "\n\n".join(draw.choices(paragraphs, k=paragraphs_each))


def project(root, tokenizer):
    """A project with one tiny run. The n-gram check is off, since by default only the smaller size would pay for it."""
    init_project(root)
    (root / "data").mkdir(exist_ok=True)
    run = {"model": {"layers": 1, "width": 32, "heads": 1, "context": 32}, "tokens": 1280, "batch_tokens": 128}
    params = {
        "sources": {"web": {"path": "data", "validation": 0.005, "adjust_split": False, "overlap": "ignore"}},
        "tokenizers": {"bpe": tokenizer},
        "runs": {"tiny": run | {"recipe": None}},
        "report": {"validation_bytes": 20_000},
    }
    (root / "params.yaml").write_text(json.dumps(params, indent=1))
    return root


def fill(root, data, size):
    """JSON Lines files of a quarter of the smaller size each. Returns the bytes of text."""
    texts, total = drawn(data, 16), 0
    for number in range(round(size / ARGS.megabytes / 1e6 * 4)):
        with (root / f"data/{number:03d}.jsonl").open("w", encoding="utf-8") as file:
            while total < (number + 1) * ARGS.megabytes * 1e6 / 4:
                file.write(json.dumps({"text": (text := next(texts))}, ensure_ascii=False) + "\n")
                total += len(text.encode())
    return total


def measured(root, *command):
    """A command's seconds, and the peak of the resident memory of all its processes together."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, cwd=root, env=ENVIRONMENT, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - started, peak


def stages(root, names=DATA_STAGES):
    return {name: measured(root, sys.executable, "-m", "lehr.stage", name) for name in names}


def trained(work, data):
    """A project of the smaller size with a tokenizer trained on it, and what that took."""
    root = project(work / "trained", {"train_on": ["web"], "vocab_size": ARGS.vocab_size})
    fill(root, data, ARGS.megabytes * 1e6)
    return root, stages(root, DATA_STAGES[:4])["tokenizers/bpe"]


def speed(work, data):
    root, _ = trained(work, data)
    source, own = root / "results/sources/web", root / "results/tokenizers/bpe"
    # A normaliser that changes nothing here makes this any other tokenizer, which tiktoken cannot stand in for.
    copy_tokenizer(own, other := work / "other")
    backend = Tokenizer(own).backend
    backend.normalizer = tokenizers.normalizers.Sequence([])
    (other / "tokenizer.json").unlink()
    backend.save(str(other / "tokenizer.json"))
    texts = list(documents(source, "train"))
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    header("tokenizer", "encode_batch_fast, MB/s", "sharding, MB/s", "ratio")
    for name, folder in (("trained by lehr", own), ("any other", other)):
        bare, started = Tokenizer(folder).backend, time.perf_counter()
        count = 0
        for at in range(0, len(texts), 1000):
            count += sum(map(len, bare.encode_batch_fast(texts[at : at + 1000], add_special_tokens=False)))
        middle = time.perf_counter()
        facts = write_shards(parts(source), Tokenizer(folder), Pieces(work / f"pieces {name}"), work / name, name)
        rates = megabytes / (middle - started), megabytes / (time.perf_counter() - middle)
        assert facts["tokens"] == count + len(texts)
        row(name, f"{rates[0]:.1f}", f"{rates[1]:.1f}", f"{rates[1] / rates[0]:.2f}")


def idle(root):
    """The best of three reruns with nothing to do, under each engine."""
    commands = {"dvc repro": ("dvc", "repro"), "snakemake": ("snakemake", "--cores", "all")}
    return {name: min(measured(root, *command)[0] for _ in range(3)) for name, command in commands.items()}


def growth(work, data):
    first, training = trained(work, data)
    header("text, MB", "read and split, s", "shard, s", "all data stages, s", "peak memory, MB")
    totals = []
    for factor in (1, 10):
        # The tokenizer is fixed, since the constant cost of training one would flatter the growth.
        root = project(work / f"times-{factor}", {"from": str(first / "results/tokenizers/bpe")})
        size, costs = fill(root, data, factor * ARGS.megabytes * 1e6), stages(root)
        totals.append((sum(seconds for seconds, _ in costs.values()), max(peak for _, peak in costs.values())))
        seconds = [costs["sources/web"][0], costs["shards/bpe/web"][0], totals[-1][0]]
        row(f"{size / 1e6:.0f}", *(f"{each:.1f}" for each in seconds), f"{totals[-1][1] / 1e6:.0f}")
    row("growth", "", "", *(f"{large / small:.2f}" for small, large in zip(*totals, strict=True)))

    measured(root, "dvc", "repro")
    stats = [file.lstat() for file in root.rglob("*") if not file.is_relative_to(root / "data")]
    disk = sum({stat.st_ino: stat.st_blocks * 512 for stat in stats}.values())
    print()
    header("measure", "result")
    row("training the tokenizer", f"{training[0]:.1f} s, {training[1] / 1e6:.0f} MB")
    row("disk beyond the raw text under DVC, all copies", f"{disk / size:.2f} times the text")
    for name, seconds in idle(root).items():
        row(f"no-op `{name}`", f"{seconds:.1f} s")


def files(work, data):
    root = project(work / "files", {"train_on": ["web"], "vocab_size": ARGS.vocab_size})
    for number, text in zip(range(ARGS.files), drawn(data, 3), strict=False):
        (folder := root / f"data/{number // 1000:03d}").mkdir(exist_ok=True)
        (folder / f"{number:06d}.txt").write_text(text, encoding="utf-8")
    header(f"{ARGS.files:,} files", "seconds", "peak memory, MB")
    for name, (seconds, peak) in stages(root).items():
        row(name, f"{seconds:.1f}", f"{peak / 1e6:.0f}")
    measured(root, "dvc", "repro")
    for name, seconds in idle(root).items():
        row(f"no-op `{name}`", f"{seconds:.1f}", "")


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("command", choices=["speed", "growth", "files"])
    flags.add_argument("--megabytes", type=float, default=100, help="the smaller size")
    flags.add_argument("--files", type=int, default=100_000)
    flags.add_argument("--vocab-size", type=int, default=32_768)
    ARGS = flags.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        globals()[ARGS.command](Path(scratch), ARGS.data)
