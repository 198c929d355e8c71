"""Tasks of lm-evaluation-harness, as scores that keep each item's result."""

import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from lehr.analysis.intervals import Array, uncertainty
from lehr.analysis.scores import Score
from lehr.console import warn
from lehr.data.corpus.leaks import Mask
from lehr.errors import LehrError, is_out_of_memory
from lehr.evaluate.harness_files import OwnTasks, harness_version
from lehr.evaluate.items import Question, question_in
from lehr.evaluate.scorer import Scorer
from lehr.evaluate.tasks import Subsets, score_of
from lehr.params.results import Eval

Sample = dict[str, Any]
"""What the harness logs of one item under one filter: its requests, and its value of each metric."""
_ACCURACIES = ("acc", "exact_match", "acc_norm", "prompt_level_strict_acc")
_QUIET = {
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # Or `datasets` would report each load to its makers.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
}


class Harness:
    """Runs the tasks of one entry of `evals`. Paths in task files are relative to `root`, the project's folder."""

    def __init__(self, name: str, entry: Eval, root: Path) -> None:
        self.key = f"evals.{name}"
        self.entry = entry
        self.root = root

    def score(self, scorer: Scorer, task: str, find_seen: Callable[[list[Question]], Mask] | None = None) -> Score:
        """Score a model on a task, or on all the tasks of a group or a tag.

        `find_seen` tells which items the model was trained on. They are known only once the harness has run.
        """
        entry = self.entry
        with self._running(task):
            from lm_eval import simple_evaluate

            from lehr.evaluate.harness_model import HarnessModel

            model = HarnessModel(scorer, entry)
            output = simple_evaluate(
                model,
                tasks=[task],
                task_manager=self._manager,
                num_fewshot=entry.chosen().get("shots"),
                limit=entry.limit,
                apply_chat_template=entry.chat,
                system_instruction=entry.system,
                bootstrap_iters=0,  # The intervals are lehr's own.
            )
        results = {name: _metrics(values) for name, values in output["results"].items()}
        by_task = [_under_first_filter(output["samples"][name]) for name in sorted(output["samples"])]
        questions = [_question(sample) for samples in by_task for sample in samples]
        subsets = Subsets(find_seen(questions) if find_seen else None)
        counted = subsets.counted(len(questions))
        figures, items = _main_figures(by_task, results.get(task, {}), counted)
        if items is None:
            given = results.get(task, {}).items()
            reported = ", ".join(f"{key.removesuffix(',none')} {value:.4g}" for key, value in given)
            warn(f"{self.key}: {task} has no accuracy or bits per byte for the tables. The harness gives: {reported}.")
        texts = ["".join(_texts_of(sample["arguments"][0])) for samples in by_task for sample in samples]
        figures |= {
            "items": int(counted.sum()),
            "truncated": model.truncated,
            "context": scorer.context,
            "lost_text": scorer.lost_share(texts),
            "harness": {"version": harness_version(), "shots": output["n-shot"], "results": results},
        }
        if items is None:
            return Score(figures)
        return score_of("bpb" if "bytes" in figures else "accuracy", items, subsets, figures)

    @cached_property
    def _manager(self) -> Any:
        from lm_eval.tasks import TaskManager

        if self.entry.include_path is None:
            return TaskManager()
        folder = self.root / Path(self.entry.include_path).expanduser()
        own = OwnTasks(folder)
        needs_built_in = not own.reached_from(self.entry.tasks) <= own.by_name.keys()
        return TaskManager(include_path=folder, include_defaults=needs_built_in)

    @contextmanager
    def _running(self, task: str) -> Iterator[None]:
        for name, value in _QUIET.items():
            os.environ.setdefault(name, value)
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        # A __pycache__ among the user's task files would count as an edit to them.
        wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            with chdir(self.root):
                yield
        except Exception as error:  # A task is a program, which fetches its data, and can fail in any way.
            if is_out_of_memory(error):
                raise
            cause = str(error) if isinstance(error, LehrError) else f"{type(error).__name__}: {error}"
            raise LehrError(f"params.yaml: {self.key}: the harness could not run {task}. {cause}") from None
        finally:
            sys.dont_write_bytecode = wrote_bytecode


def _metrics(values: dict[str, Any]) -> dict[str, float]:
    """Return the harness's own figures of a task or a group. Their keys are `METRIC,FILTER`."""
    figures = {key: value for key, value in values.items() if "," in key and "_stderr," not in key}
    return {key: float(value) for key, value in figures.items() if isinstance(value, Real)}


def _under_first_filter(samples: Sequence[Sample]) -> list[Sample]:
    """A task may extract its answers in several ways. The first is its main one."""
    return [sample for sample in samples if sample["filter"] == samples[0]["filter"]]


def _texts_of(arguments: Sequence[Any]) -> list[str]:
    return [argument for argument in arguments if isinstance(argument, str)]


def _question(sample: Sample) -> Question:
    """Return an item as the search of the training data needs it. Its target may be the number of a choice."""
    requests = [_texts_of(arguments) for arguments in sample["arguments"]]
    target = sample["target"]
    is_choice = isinstance(target, int) and 0 <= target < len(requests) and len(requests) > 1
    context, *continuation = requests[target if is_choice else 0]
    answer = continuation[0] if is_choice and continuation else str(target)
    return question_in(context, answer, sample["doc"].values())


def _main_figures(
    by_task: list[list[Sample]], reported: dict[str, float], counted: Mask
) -> tuple[dict[str, Any], Array | None]:
    """Return the items of an accuracy or of bits per byte, and before them other figures of those that are `counted`.

    Some metrics, such as BLEU, are no sum over items.
    """
    samples = [sample for samples in by_task for sample in samples]
    shared = [metric for metric in samples[0]["metrics"] if all(metric in sample for sample in samples)]
    if "bits_per_byte" in shared:
        log_probabilities, sizes = np.array([sample["bits_per_byte"] for sample in samples], dtype=float).T
        bits = -log_probabilities / math.log(2)
        return {"bytes": int(sizes[counted].sum())}, np.stack([bits, sizes])
    metrics = [_accuracy_in(of_task[0]) for of_task in by_task]
    if not all(metrics):
        return {}, None

    metric = " and ".join(dict.fromkeys(metrics))
    values, sizes = _weighted(by_task, metrics, reported)
    figures: dict[str, Any] = {"metric": metric}
    if metric == "acc" and "acc_norm" in shared:
        normalized, weights = _weighted(by_task, ["acc_norm"] * len(by_task), reported)
        normalized, weights = normalized[counted], weights[counted]
        figures["accuracy_normalized"] = float(normalized.sum() / weights.sum())
        figures["stderr_normalized"] = uncertainty(normalized, weights)["stderr"]
    choices = np.array([len(sample["arguments"]) for sample in samples])
    if choices.min() > 1:  # Multiple choice makes a request for each choice.
        figures["chance"] = float(np.average(1 / choices[counted], weights=sizes[counted]))
    return figures, np.stack([values, sizes])


def _accuracy_in(sample: Sample) -> str:
    """Return the metric that is an item's accuracy, or "" if it has none."""
    return next((name for name in _ACCURACIES if name in sample["metrics"] and np.ndim(sample[name]) == 0), "")


def _weighted(by_task: list[list[Sample]], metrics: list[str], reported: dict[str, float]) -> tuple[Array, Array]:
    """Return each item's value times its weight, and its weight. `metrics` has one for each task.

    Items count alike, unless a group reports the plain mean of tasks that differ in size. Then the tasks count alike.
    """
    tasks = zip(by_task, metrics, strict=True)
    values = np.array([sample[metric] for samples, metric in tasks for sample in samples], dtype=float)
    mean_size = len(values) / len(by_task)
    tasks_alike = np.concatenate([np.full(len(samples), mean_size / len(samples)) for samples in by_task])
    target = reported.get(f"{metrics[0]},{by_task[0][0]['filter']}", values.mean())
    weights = np.ones(len(values)) if math.isclose(target, values.mean()) else tasks_alike
    return values * weights, weights
