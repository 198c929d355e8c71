"""Tasks of lm-evaluation-harness, as scores that keep each item's result. Importing this needs the harness."""

import logging
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from lehr.analysis.intervals import Array, uncertainty
from lehr.analysis.scores import Score
from lehr.console import warn
from lehr.data.corpus.leaks import Mask
from lehr.data.sft.chat import listed_stops
from lehr.data.sft.span_tokenizer import SpanTokenizer
from lehr.errors import LehrError, is_out_of_memory
from lehr.evaluate.harness_files import OwnTasks, harness_version
from lehr.evaluate.items import Question, question_in
from lehr.evaluate.scorer import Ending, Scorer
from lehr.evaluate.tasks import Subsets, score_of
from lehr.params.results import Eval

Sample = dict[str, Any]
"""What the harness logs of one item under one filter: its requests, and its value of each metric."""
_ACCURACIES = ("acc", "exact_match", "acc_norm", "prompt_level_strict_acc")
_QUIET = {
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # Or `datasets` would report each load to its makers.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


class Harness:
    """Runs the tasks of one entry of `evals`. Paths in task files are relative to `root`, the project's folder."""

    def __init__(self, name: str, entry: Eval, root: Path, find_seen: Callable[[list[Question]], Mask]) -> None:
        """`find_seen` tells which items the model was trained on. They are known only once the harness has run."""
        self.key = f"evals.{name}"
        self.entry = entry
        self.root = root
        self.find_seen = find_seen

    def score(self, scorer: Scorer, task: str, text_context: int) -> Score:
        """Score a model on a task, or on all of a group or a tag. Whole texts go in windows of `text_context`."""
        entry = self.entry
        with self._running(task):
            from lm_eval import simple_evaluate

            model = _Model(scorer, entry, text_context)
            output = simple_evaluate(
                model,
                tasks=[task],
                task_manager=self._manager,
                limit=entry.limit,
                apply_chat_template=entry.chat,
                system_instruction=entry.system,
                bootstrap_iters=0,  # The intervals are lehr's own.
            )
        results = {name: _metrics(values) for name, values in output["results"].items()}
        # A task may extract its answers in several ways. The first is its main one.
        logged = [output["samples"][name] for name in sorted(output["samples"])]
        by_task = [[sample for sample in samples if sample["filter"] == samples[0]["filter"]] for samples in logged]
        questions = [_question(sample) for samples in by_task for sample in samples]
        subsets = Subsets(self.find_seen(questions))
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
            "context": text_context if "bytes" in figures else scorer.context,
            "lost_text": scorer.lost_share(texts),
            "harness": {"version": harness_version(), "shots": output["n-shot"], "results": results},
        }
        if items is None:
            return Score(figures)
        return score_of("bpb" if "bytes" in figures else "accuracy", items, subsets, figures)

    @cached_property
    def _manager(self) -> Any:
        from lm_eval.tasks import TaskManager

        shots = self.entry.chosen().get("shots")

        class WithShots(TaskManager):
            """The harness's own `num_fewshot` passes over a task that declares 0."""

            def load(self, *arguments: Any, **options: Any) -> Any:
                loaded = super().load(*arguments, **options)
                for task in loaded["tasks"].values() if shots is not None else ():
                    task.set_config(key="num_fewshot", value=shots)
                return loaded

        if self.entry.include_path is None:
            return WithShots()
        folder = self.root / Path(self.entry.include_path).expanduser()
        own = OwnTasks(folder)
        needs_built_in = not own.reached_from(self.entry.tasks) <= own.by_name.keys()
        return WithShots(include_path=folder, include_defaults=needs_built_in)

    @contextmanager
    def _running(self, task: str) -> Iterator[None]:
        for name, value in _QUIET.items():
            os.environ.setdefault(name, value)
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        # A __pycache__ among the user's task files would count as an edit to them.
        wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        local_rank = os.environ.pop("LOCAL_RANK", None)  # With one above 0, the harness keeps its results to itself.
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
            if local_rank is not None:
                os.environ["LOCAL_RANK"] = local_rank


class _Model(TemplateLM):
    """Answers requests as the `hf` back end does. Every rank runs the whole harness, and the scorer shares out work."""

    tokenizer_name = "lehr"  # The harness would name a cache by this.

    def __init__(self, scorer: Scorer, entry: Eval, text_context: int) -> None:
        super().__init__()
        self.scorer = scorer
        self.text_scorer = replace(scorer, context=text_context)
        self.chat = scorer.chat if entry.chat else None
        self.spans = SpanTokenizer(scorer.tokenizer)
        self.start_ids = scorer.start_ids(entry.boundary)
        self.truncated = 0
        """The requests so far that did not fit the context, and so lost their start."""

    @property
    def eot_token_id(self) -> int:
        """The token that ends a text."""
        return self.scorer.tokenizer.stop

    @property
    def prefix_token_id(self) -> int:
        """The token from which a text without context is predicted."""
        return self.scorer.tokenizer.boundary

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        """Return a text's ids, after the start token if the tokenizer adds one and the text lacks it."""
        ids, _ = self.spans.encode(string, [])
        if add_special_tokens is False or ids[: len(self.start_ids)] == self.start_ids:
            return ids
        return self.start_ids + ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Return a conversation's text. Without the prompt for a reply, the last message is a reply's start.

        Reasoning is switched off, or an answer's likelihood would be taken where the model expects to start thinking.
        """
        assert self.chat is not None
        if add_generation_prompt:
            return self.chat.template.write(chat_history, ask=True, direct=True)
        return self.chat.template.write(chat_history[:-1], ask=True, direct=True) + chat_history[-1]["content"]

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **options: Any
    ) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether all of its tokens were the likeliest."""
        contexts = [context or [self.prefix_token_id] for _, context, _ in requests]
        sequences = [context + request[2] for context, request in zip(contexts, requests, strict=True)]
        self.truncated += sum(map(self.scorer.is_overlong, sequences))
        nats, misses = self.scorer.measure(sequences, [len(context) for context in contexts], misses=True)
        return list(zip((-nats).tolist(), (misses == 0).tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Return each whole text's log-probability, from windows that do not overlap."""
        sequences = [[self.prefix_token_id, *self.tok_encode(request.args[0])] for request in requests]
        # The harness fills its last window with context from the one before.
        (nats,) = self.text_scorer.measure(sequences, [1] * len(sequences), fill_last=True)
        return (-nats).tolist()

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Return each prompt's greedy answer."""
        stop_ids = tuple(self.chat.stops() if self.chat else listed_stops(self.scorer.tokenizer))
        by_ending = defaultdict(list)
        for index, request in enumerate(requests):
            options = normalize_gen_kwargs(request.args[1])
            if options["do_sample"]:
                raise LehrError(f"the task {request.task_name} samples its answers, and lehr gives greedy ones only.")
            stop_texts = tuple(filter(None, options["until"]))
            ending = Ending(options["max_gen_toks"], stop_ids, stop_texts, after_reasoning=self.chat is not None)
            by_ending[ending].append(index)
        answers: dict[int, str] = {}
        for ending, indices in by_ending.items():
            prompts = [self.tok_encode(requests[index].args[0]) or [self.prefix_token_id] for index in indices]
            texts, truncated = self.scorer.answers(prompts, ending)
            answers.update(zip(indices, texts, strict=True))
            self.truncated += truncated
        return [answers[index] for index in range(len(requests))]


def _metrics(values: dict[str, Any]) -> dict[str, float]:
    """Return the harness's own figures of a task or a group. Their keys are `METRIC,FILTER`."""
    figures = {key: value for key, value in values.items() if "," in key and "_stderr," not in key}
    return {key: float(value) for key, value in figures.items() if isinstance(value, Real)}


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
