"""The time of each kind of stage under default settings, small and large. Run it on an idle machine.

training   tokens a second of each architecture, at 2 x 96 and at 4 x 384
results    scoring, lm-eval and export, for a small model of lehr's and for SmolLM2-135M
rerun      both engines with nothing to do, in projects of 20 and of 200 runs
"""

import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from common import build, header, parser, project, row
from race import novels

from lehr.pipeline.engines import check
from lehr.pipeline.runner import run_stage

SMALL = {"layers": 2, "width": 96, "heads": 3, "feed_forward": 192, "context": 256}
LARGE = {"layers": 4, "width": 384, "heads": 6, "feed_forward": 1024, "context": 256}
ARCHITECTURES = {"dense": {}, "hybrid": {"pattern": "SL"}, "experts": {"experts": 8}, "ternary": {"weights": "ternary"}}
BATCH = 2048
QUESTIONS = 200


def with_text(data, **sections):
    text = {"sources": {"corpus": novels(data)}, "tokenizers": {"bpe": {"train_on": ["corpus"], "vocab_size": 4096}}}
    return text | sections


def timed_stages(root, params):
    """Run a project's stages in this process, and return each one's seconds."""
    seconds, made = {}, project(root, params)
    with contextlib.chdir(root):
        for stage in check(made)[1]:
            started = time.perf_counter()
            run_stage(made, stage)
            seconds[stage] = time.perf_counter() - started
    return seconds


def training(root, data):
    runs = {
        f"{name}-{size}": {"model": shape | changes, "tokens": steps * BATCH}
        for name, changes in ARCHITECTURES.items()
        for size, shape, steps in (("small", SMALL, 80), ("large", LARGE, 30))
    }
    defaults = {"recipe": None, "batch_tokens": BATCH, "runtime": {"log_every": 1}}
    build(root, with_text(data, defaults=defaults, runs=runs), until="evals/dense-small")

    def speed(run):
        rows = map(json.loads, (root / f"results/models/{run}/train.jsonl").read_text().splitlines())
        return f"{statistics.median(each['tokens_per_second'] for each in rows):,.0f}"

    header("tokens/s", "small", "large")
    for name in ARCHITECTURES:
        row(name, speed(f"{name}-small"), speed(f"{name}-large"))


def results(root, data):
    (tasks := root / "tasks").mkdir()
    questions = (data / "piqa/valid.jsonl").read_text(encoding="utf-8").splitlines()[:QUESTIONS]
    labels = (data / "piqa/valid-labels.lst").read_text().split()
    items = [
        json.dumps(json.loads(each) | {"label": int(label)}) for each, label in zip(questions, labels, strict=False)
    ]
    (tasks / "items.jsonl").write_text("\n".join(items))
    task = {"task": "local_piqa", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task["dataset_kwargs"] = {"data_files": {"test": str(tasks / "items.jsonl")}}
    task |= {
        "doc_to_text": "Question: {{goal}}\nAnswer:",
        "doc_to_choice": "{{[sol1, sol2]}}",
        "doc_to_target": "label",
    }
    (tasks / "task.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))

    models = {
        "runs": {"small": {"recipe": None, "model": SMALL, "batch_tokens": BATCH, "tokens": 10 * BATCH}},
        "pretrained": {"large": {"from": "HuggingFaceTB/SmolLM2-135M"}},
    }
    exports = {size: {"from": size, "formats": ["hf", "gguf"], "quantize": "q8_0"} for size in ("small", "large")}
    params = with_text(data, **models, exports=exports)
    plain = timed_stages(root, params)
    # Scores are kept one by one, so this time the evaluations do only the harness's task.
    harness = {"piqa": {"task": "lm_eval", "tasks": ["local_piqa"], "include_path": "tasks"}}
    with_task = timed_stages(root, params | {"evals": harness})

    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    def harness_alone(size):
        started, manager = time.perf_counter(), TaskManager(include_path=tasks, include_defaults=False)
        arguments = {"pretrained": str(root / f"results/exports/{size}/hf"), "dtype": "float32"}
        simple_evaluate("hf", arguments, ["local_piqa"], batch_size=16, device="cpu", task_manager=manager)
        return time.perf_counter() - started

    times = {
        "scoring the held-out novels": lambda size: plain[f"evals/{size}"],
        f"lm-eval, {QUESTIONS} questions": lambda size: with_task[f"evals/{size}"],
        "the same by the harness alone": harness_alone,
        "export to hf and gguf": lambda size: plain[f"exports/{size}"],
    }
    rows = [[name, f"{seconds('small'):.1f}", f"{seconds('large'):.1f}"] for name, seconds in times.items()]
    header("seconds", "small", "large")
    for cells in rows:
        row(*cells)


def rerun(root, data):
    def seconds(*command):
        started = time.perf_counter()
        subprocess.run(command, cwd=root, check=True, capture_output=True)
        return f"{time.perf_counter() - started:.1f}"

    (root / "text.txt").write_bytes(next((data / "tinyshakespeare").glob("*.txt")).read_bytes()[:30_000])
    params = {"sources": {"text": {"path": "text.txt"}}, "tokenizers": {"bpe": {"train_on": ["text"]}}}
    params["defaults"] = {"recipe": None, "model": {"layers": 1, "width": 32, "context": 32}, "batch_tokens": 64}
    rows = []
    for count in (20, 200):
        build(root, params | {"runs": {f"run-{seed}": {"seed": seed, "tokens": 128} for seed in range(count)}})
        seconds("dvc", "commit", "--force")
        for _ in range(2):  # The first time, each engine records what it finds.
            taken = seconds("dvc", "repro"), seconds("snakemake", "--cores", "all")
        rows.append([count, *taken])
    header("runs", "dvc repro", "snakemake")
    for cells in rows:
        row(*cells)


if __name__ == "__main__":
    parts = {"training": training, "results": results, "rerun": rerun}
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="*", default=list(parts))
    arguments = flags.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch), arguments.data)
