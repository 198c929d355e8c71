"""Are lehr's scores those of plain transformers, of the published record and of lm-eval? All with GPT-2.

`wikitext` and `lambada-200` take under a minute each on one core, `lambada` about ten. `lm-eval` needs --lm-eval, the
path of that program in an environment of its own, and takes about two.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from lehr.data.io.files import list_files
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.evaluate.items import EvalSet
from lehr.evaluate.scorer import Scorer
from lehr.evaluate.tasks import QUESTION_TASKS, text_score
from lehr.model.load_model import load_model
from lehr.params.results import Eval
from lehr.train.ranks import Ranks

ITEMS = 100
PROMPT = "Question: {goal}\nAnswer:"


def ask(scorer, data, **settings):
    entry = Eval(**settings)
    questions = EvalSet("check", entry, lambda key: list_files(entry.paths()[key], data)).questions()
    return QUESTION_TASKS[entry.task](scorer, entry, questions)


def wikitext(scorer, arguments):
    lines = (arguments.data / "wikitext-2-raw/wiki.test.raw").read_text(encoding="utf-8").splitlines(keepends=True)
    ours = text_score(scorer, ["".join(lines[:200])]).figures
    return [(key, ours[key], known) for key, known in (("tokens", 12075), ("bytes", 52486), ("bpb", 1.1319))]


def lambada(scorer, arguments, limit=None, known=(0.3256, 40.06)):
    ours = ask(scorer, arguments.data, task="last_word", path="lambada/lambada_test.jsonl", limit=limit).figures
    return [("accuracy", ours["accuracy"], known[0]), ("perplexity", ours["perplexity"], known[1])]


def lm_eval(scorer, arguments):
    files = {"path": "piqa/valid.jsonl", "labels": "piqa/valid-labels.lst"}
    ours = ask(scorer, arguments.data, task="choice", prompt=PROMPT, choices=["{sol1}", "{sol2}"], limit=ITEMS, **files)
    rows, labels = ((arguments.data / name).read_text(encoding="utf-8").splitlines()[:ITEMS] for name in files.values())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        items = [json.dumps(json.loads(row) | {"label": int(label)}) for row, label in zip(rows, labels, strict=True)]
        (folder / "items.jsonl").write_text("\n".join(items))
        task = {
            "task": "local_piqa",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": PROMPT.replace("{goal}", "{{goal}}"),
            "doc_to_choice": "{{[sol1, sol2]}}",
            "doc_to_target": "label",
            "metric_list": [{"metric": name, "aggregation": "mean"} for name in ("acc", "acc_norm")],
        }
        (folder / "task.yaml").write_text(json.dumps(task))
        command = [arguments.lm_eval, "--model", "hf", "--model_args", f"pretrained={scorer.tokenizer.folder}"]
        command += ["--tasks", "local_piqa", "--include_path", folder, "--device", "cpu", "--batch_size", "16"]
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
        command += ["--output_path", folder / "out", "--log_samples"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | offline | {"PYTHONPATH": ""})
        theirs = json.loads(next(folder.glob("out/*/results_*.json")).read_text())["results"]["local_piqa"]
        samples = [json.loads(x) for x in next(folder.glob("out/*/samples_*.jsonl")).read_text().splitlines()]
    names = {"accuracy": "acc", "stderr": "acc_stderr", "accuracy_normalized": "acc_norm"}
    agreeing = sum(ours.items[0][each["doc_id"]] == each["acc"] for each in samples)
    figures = [(key, ours.figures[key], theirs[f"{name},none"]) for key, name in names.items()]
    return [*figures, ("items with the same verdict", agreeing, len(samples))]


CHECKS = {
    "wikitext": wikitext,
    "lambada-200": lambda scorer, arguments: lambada(scorer, arguments, 200, (0.370, 35.74)),
    "lm-eval": lm_eval,
    "lambada": lambada,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=["wikitext", "lambada-200"], help=f"Of: {', '.join(CHECKS)}.")
    parser.add_argument("--data", type=Path, default=os.environ.get("LEHR_DATA", "../shared/data"))
    parser.add_argument("--lm-eval", default="lm_eval")
    arguments = parser.parse_args()
    folder = Path(
        snapshot_download(
            "openai-community/gpt2", allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"]
        )
    )
    model = load_model(folder)
    print("| check | figure | lehr | reference |\n| --- | --- | ---: | ---: |")
    for check in arguments.checks:
        scorer = Scorer(model, Tokenizer(folder), Ranks(), model.context, check)
        for name, ours, known in CHECKS[check](scorer, arguments):
            print(f"| {check} | {name} | {ours:.6g} | {known:.6g} |", flush=True)
