"""Reading, splitting and tokenising, with default settings. Each command prints a Markdown table.

growth     time and peak memory at one size and at ten times that; then disk and no-op reruns under the real engines
cores      reading on one core and on two, for each way of storing the text
datatrove  reading and tokenising beside datatrove, with the same tokenizer
chinese    training a tokenizer on a script without spaces
files      a source of many small files

The text is runs of four of the novels' words, drawn at random. So it tokenises as English does, and never repeats.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq
import tokenizers
from common import header, parser, peer_python, row

from lehr.commands.init import init_project
from lehr.data.tokens.tokenizer import Tokenizer, copy_tokenizer

READ, TRAIN_TOKENIZER, TOKENISE = "sources/web", "tokenizers/bpe", "shards/bpe/web"
UP_TO_TOKENS = ["plan", READ, "gates/tokenizers/bpe", TRAIN_TOKENIZER, TOKENISE]
ALL_STAGES = [*UP_TO_TOKENS, "gates/models/tiny", "models/tiny", "evals/tiny"]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

data, tokenizer, output, workers, batch = sys.argv[1:]
options = {"eos_token": "<|endoftext|>", "shuffle_documents": False, "batch_size": int(batch)}
steps = [JsonlReader(data), DocumentTokenizer(output, tokenizer, **options)]
LocalPipelineExecutor(steps, tasks=int(workers), logging_dir=output + "/logs", start_method="fork").run()
"""


def texts_of(file):
    with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8") as lines:
        return [json.loads(line)["text"] for line in lines]


def drawn(runs, runs_each=150):
    """Yields documents, a thousand at a time."""
    runs, draw = pa.array(runs), np.random.default_rng(0)
    while True:
        chosen = runs.take(draw.integers(len(runs), size=1000 * runs_each))
        yield pc.binary_join(pa.FixedSizeListArray.from_arrays(chosen, runs_each).cast(pa.list_(pa.string())), "")


def english_runs():
    words = " ".join(texts_of(ARGS.data / "novels/train.jsonl.gz")).split(" ")
    return [" ".join(words[start : start + 4]) + " " for start in range(0, len(words), 4)]


def fill(folder, size, files=8, runs=None):
    """Write JSON Lines files of about `size` bytes in all."""
    folder.mkdir(parents=True, exist_ok=True)
    batches = drawn([json.dumps(run, ensure_ascii=False)[1:-1] for run in runs or english_runs()])
    for number in range(files):
        with (folder / f"{number:03d}.jsonl").open("w", encoding="utf-8") as file:
            while file.tell() < size / files:
                file.writelines(f'{{"text": "{text}"}}\n' for text in next(batches).to_pylist())


def project(root, tokenizer=None, **source):
    """A project with one tiny run."""
    init_project(root)
    run = {"model": {"layers": 1, "width": 32, "heads": 1, "context": 32}, "tokens": 1280, "batch_tokens": 128}
    params = {
        "sources": {"web": {"path": "data"} | source},
        "tokenizers": {"bpe": tokenizer or {"train_on": ["web"], "vocab_size": ARGS.vocab_size}},
        "runs": {"tiny": run | {"recipe": None}},
        "report": {"validation_bytes": 200_000},
    }
    (root / "params.yaml").write_text(json.dumps(params, indent=1, default=str))
    return root


def measured(root, *command, **variables):
    """A command's seconds, and the peak of the resident memory of all its processes together."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, cwd=root, env=ENVIRONMENT | variables, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.1)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - started, peak


def stages(root, names, before=()):
    return {name: measured(root, *before, sys.executable, "-m", "lehr.stage", name) for name in names}


def idle(root):
    """The best of three reruns with nothing to do, under each engine."""
    measured(root, "dvc", "repro")
    commands = {"dvc repro": ("dvc", "repro"), "snakemake": ("snakemake", "--cores", "all")}
    return {name: min(measured(root, *command)[0] for _ in range(3)) for name, command in commands.items()}


def growth(work):
    costs, size = [], ARGS.megabytes * 1e6
    for factor in (1, 10):
        fill((root := project(work / f"times-{factor}")) / "data", factor * size, files=factor * 4)
        found = stages(root, ALL_STAGES)
        del found["models/tiny"]  # It is run only for the evaluation, which searches the source for held-out text.
        costs.append(
            found | {"all": (sum(each[0] for each in found.values()), max(each[1] for each in found.values()))}
        )
    header("stage", "seconds", "at ten times", "ratio", "peak MB", "at ten times", "ratio")
    for name, (seconds, peak) in costs[0].items():
        more_seconds, higher_peak = costs[1][name]
        times = f"{seconds:.1f}", f"{more_seconds:.1f}", f"{more_seconds / seconds:.1f}"
        row(name, *times, f"{peak / 1e6:.0f}", f"{higher_peak / 1e6:.0f}", f"{higher_peak / peak:.2f}")

    root = work / "times-1"
    for name, seconds in idle(root).items():
        print(f"A no-op `{name}` takes {seconds:.1f} s.")
    stats = [file.lstat() for file in root.rglob("*") if not file.is_relative_to(root / "data")]
    disk = sum({stat.st_ino: stat.st_blocks * 512 for stat in stats}.values())
    print(f"Under DVC, all copies take {disk / size:.2f} times the files' size on disk.")


def cores(work):
    size = ARGS.megabytes * 1e6
    fill(work / "many", size, files=100)
    fill(work / "one", size, files=1)
    with (work / "one/000.jsonl").open("rb") as plain, gzip.open(work / "one.jsonl.gz", "wb", 1) as packed:
        shutil.copyfileobj(plain, packed)
    pq.write_table(pyarrow.json.read_json(work / "one/000.jsonl"), work / "one.parquet", row_group_size=1000)
    sources = {
        "100 files": {"path": work / "many"},
        "one file": {"path": work / "one"},
        "half of it, by `max_bytes`": {"path": work / "one", "max_bytes": int(size / 2)},
        "one gzipped file": {"path": work / "one.jsonl.gz"},
        "one Parquet file": {"path": work / "one.parquet"},
    }
    header("source", "reading on one core, s", "on two", "speed-up", "with the search for copies", "on two", "speed-up")
    for name, source in sources.items():
        cells = []
        for searches in (False, True):
            seconds = []
            for allowed in ("0", "0,1"):
                root = project(work / "project", adjust_split=searches, **source)
                seconds.append(stages(root, ["plan", READ], ["taskset", "-c", allowed])[READ][0])
                shutil.rmtree(root)
            cells += [*(f"{each:.1f}" for each in seconds), f"{seconds[0] / seconds[1]:.2f}"]
        row(name, *cells)


def datatrove(work):
    """datatrove neither holds text out, nor removes copies, nor checks what it wrote. Its best setting counts."""
    packages = "datatrove[io]==0.10.1", "orjson", "regex", f"tokenizers=={tokenizers.__version__}"
    python = peer_python("datatrove", *packages)
    fill(work / "data", ARGS.megabytes * 1e6)
    stages(root := project(work / "first", path=work / "data"), UP_TO_TOKENS[:4])
    own, other = root / "results" / TRAIN_TOKENIZER, work / "other"
    # A normaliser that changes nothing here makes this any other tokenizer, which tiktoken cannot stand in for.
    copy_tokenizer(own, other)
    backend = Tokenizer(own).backend
    backend.normalizer = tokenizers.normalizers.Sequence([])
    (other / "tokenizer.json").unlink()
    backend.save(str(other / "tokenizer.json"))

    header("who", "seconds", "MB/s", "peak MB")

    def show(name, costs):
        seconds, peak = sum(each[0] for each in costs), max(each[1] for each in costs)
        row(name, f"{seconds:.1f}", f"{ARGS.megabytes / seconds:.1f}", f"{peak / 1e6:.0f}")

    for name, folder in (("its own tokenizer", own), ("any other", other)):
        root = project(work / name, {"from": folder}, path=work / "data")
        show(f"lehr, with {name}", stages(root, UP_TO_TOKENS).values())
    for workers, batch in (("1", "10000"), ("2", "10000"), ("2", "1000")):
        command = [python, "-c", DATATROVE, "data", own / "tokenizer.json", f"out-{workers}-{batch}", workers, batch]
        threads = {"TOKENIZERS_PARALLELISM": str(workers == "1").lower()}
        show(f"datatrove, {workers} tasks, batches of {batch}", [measured(work, *command, **threads)])


def chinese(work):
    """Runs of three characters make nearly every clause a new word, as in real text."""
    text = "".join(each for file in sorted(ARGS.data.glob("text-zh/*.jsonl")) for each in texts_of(file))
    runs = [text[start : start + 3] for start in range(len(text))]
    fill((root := project(work / "chinese")) / "data", ARGS.megabytes * 1e6, runs=runs)
    seconds, peak = stages(root, UP_TO_TOKENS[:4])[TRAIN_TOKENIZER]
    header("seconds", "peak MB")
    row(f"{seconds:.0f}", f"{peak / 1e6:.0f}")


def files(work):
    root = project(work / "files")
    for thousand, texts in zip(range(ARGS.files // 1000), drawn(english_runs(), 30), strict=False):
        (folder := root / f"data/{thousand:03d}").mkdir(parents=True)
        for number, text in enumerate(texts.to_pylist()):
            (folder / f"{number:03d}.txt").write_text(text, encoding="utf-8")
    header(f"{ARGS.files:,} files", "seconds", "peak MB")
    for name, (seconds, peak) in stages(root, UP_TO_TOKENS).items():
        row(name, f"{seconds:.1f}", f"{peak / 1e6:.0f}")
    for name, seconds in idle(root).items():
        row(f"no-op `{name}`", f"{seconds:.1f}", "")


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("command", choices=["growth", "cores", "datatrove", "chinese", "files"])
    flags.add_argument("--megabytes", type=float, default=1000, help="for `growth`, the smaller size")
    flags.add_argument("--files", type=int, default=100_000)
    flags.add_argument("--vocab-size", type=int, default=32_768)
    ARGS = flags.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        globals()[ARGS.command](Path(scratch))
