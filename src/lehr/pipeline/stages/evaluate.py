"""Score a model, and draw a few samples."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lehr.analysis.scores import Score, Scores
from lehr.console import warn
from lehr.data.media.clips import Clips
from lehr.data.tokens.tokenizer import Tokenizer, require_embeddings
from lehr.disk import digest, read_json
from lehr.evaluate.harness import Harness
from lehr.evaluate.items import EvalSet, Question, sample_of
from lehr.evaluate.media_scores import HeldOut
from lehr.evaluate.scorer import Scorer
from lehr.evaluate.seen import Probe, QuestionProbe, TextProbe
from lehr.evaluate.tasks import QUESTION_TASKS, Subsets, text_score
from lehr.inference.generate import generate
from lehr.inference.media_model import MediaModel
from lehr.model.devices import varying_shapes
from lehr.model.load_model import load_model
from lehr.params.methods import METHODS
from lehr.params.results import Eval
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared.inputs import files, validation_texts
from lehr.pipeline.stages.shared.training_data import TrainingData
from lehr.pipeline.store.entries import Entry
from lehr.train.precision import allow_tf32

_TEMPERATURE = 0.8
Seen = NDArray[np.bool_] | None


class _Work(NamedTuple):
    """A score to compute."""

    score: Callable[[Seen], Score | None]
    """Runs the model, given which items it was trained on."""
    probe: Probe | None = None
    """The items to look for in the training data. Without it, that is for `score` to do."""


_Job = tuple[Any, Callable[[], _Work]]
"""What decides a score apart from the model, and the function that reads its items."""


def run(context: Context) -> dict[str, Any]:
    """Write scores.json and items.safetensors. A score that an earlier result of this stage has is taken from it."""
    # Scores are compared to a thousandth of a bit, and bf16's rounding would show in them. TF32's is 8 times finer.
    allow_tf32(context.ranks.device, context.runtime.precision)
    evaluation = _Evaluation(context)
    scores = Scores()
    known = _earlier_scores(context)
    training = evaluation.training
    lineage = [context.digest(role) for role in context.spec.needs if not role.startswith(("source:", "clips:"))]
    model_key = [lineage, training.length, training.unchecked, context.settings["context"]]
    jobs = evaluation.jobs()
    keys = {name: digest([model_key, decided_by]) for name, (decided_by, _) in jobs.items()}
    works = {name: read() for name, (_, read) in jobs.items() if keys[name] not in known}
    probes = {name: work.probe for name, work in works.items() if work.probe}
    seen = training.seen(probes) if probes else {}  # One search serves all the scores.
    for name, key in keys.items():
        with varying_shapes():
            score = known.get(key) or works[name].score(seen.get(name))
        if score:
            scores.evals[name] = _tagged(score, unchecked=training.unchecked) if score.seen is not None else score
            scores.keys[name] = key
    if context.ranks.leader:
        scores.samples = [evaluation.sample(prompt) for prompt in context.settings["prompts"]]
        for source in evaluation.media:
            scores.samples += evaluation.held_out(source).samples()
        scores.write(context.out)
    return {}


class _Evaluation:
    """The scores and samples of one model. The model is loaded only when one of them has to be computed."""

    def __init__(self, context: Context) -> None:
        self.context, self.settings = context, context.settings
        self.media = [role.removeprefix("clips:") for role in context.spec.needs if role.startswith("clips:")]
        self.training = TrainingData(context)

    def jobs(self) -> dict[str, _Job]:
        """Return the job of each score, by its name."""
        context = self.context
        jobs: dict[str, _Job] = {}
        for source in self.settings["sources"]:
            decided_by: Any = [context.digest(f"source:{source}"), self.settings["validation_bytes"]]
            jobs[source] = (decided_by, partial(self._validation_work, source))
        for source in self.media:
            jobs[source] = (context.digest(f"clips:{source}"), _unsearched(self._media_score, source))
        for name, values in self.settings["evals"].items():
            entry = Eval.model_validate(values)
            if entry.task == "lm_eval":
                jobs |= self._harness_jobs(name, entry)
                continue
            pins = {key: context.spec.files[f"evals.{name}.{key}"] for key in entry.paths()}
            decided_by = [values, pins]
            for language in entry.languages:
                jobs[f"{name}.{language}"] = ([decided_by, language], partial(self._eval_work, name, entry, language))
            if not entry.languages:
                jobs[name] = (decided_by, partial(self._eval_work, name, entry, None))
        for method in METHODS.values():  # Some scores can be had only in training, which leaves them with the model.
            file = context.need("model").folder / str(method.score_file)
            if method.score and file.exists():
                jobs[method.score] = (file.name, _unsearched(_stored_score, file))
        return jobs

    def _harness_jobs(self, name: str, entry: Eval) -> dict[str, _Job]:
        """Each task is a job of its own, so that adding one does not run the others again."""
        pins = [pin for key, pin in self.context.spec.files.items() if key.startswith(f"evals.{name}.")]
        settings = {key: value for key, value in entry.chosen().items() if key != "tasks"}

        @cache
        def harness() -> Harness:
            if entry.include_path:  # This checks that the task files are still those that were planned.
                files(self.context, f"evals.{name}.include_path", entry.include_path)
            return Harness(name, self._as_it_can_be_asked(name, entry), self.context.project.home)

        def find_seen(questions: list[Question]) -> NDArray[np.bool_]:
            return self.training.seen({name: QuestionProbe(questions, self.training.length)})[name]

        def score(task: str) -> Score:
            result = harness().score(self._labelled_scorer(f"{name}.{task}"), task, find_seen)
            return _tagged(result, task=entry.task, limit=entry.limit, **self._chat_figure(entry))

        return {f"{name}.{task}": ([settings, pins, task], _unsearched(score, task)) for task in entry.tasks}

    def _as_it_can_be_asked(self, name: str, entry: Eval) -> Eval:
        """Return an entry without `chat` for a model that has no chat template, such as the base of a fine-tune."""
        if not entry.chat or self._scorer.chat:
            return entry
        warn(f"evals.{name}: {self.context.spec.name} has no chat template, so it is asked in raw text.")
        return entry.model_copy(update={"chat": False, "system": None})

    def _chat_figure(self, entry: Eval) -> dict[str, bool]:
        """For an entry with `chat`, say whether the model has a template to be asked under."""
        return {"chat_template": self._scorer.chat is not None} if entry.chat else {}

    def sample(self, prompt: str) -> dict[str, Any]:
        """Let the model continue a prompt, which it sees as the start of a document."""
        model, tokenizer = self._scorer.model, self._scorer.tokenizer
        start = [tokenizer.boundary, *tokenizer.encode(prompt)]
        require_embeddings(tokenizer, model.vocab_size, [start])
        try:
            ids = list(generate(model, start, self.settings["sample_tokens"], [tokenizer.stop], _TEMPERATURE))
        except RuntimeError as error:
            if "probability tensor" not in str(error):  # torch.multinomial's words for a NaN or an infinity.
                raise
            warn(f"{self.context.spec.id}: the model's output is not finite, so it gives no sample.")
            ids = []
        return {"prompt": prompt, "text": tokenizer.decode(ids)}

    @cached_property
    def _scorer(self) -> Scorer:
        folder, ranks = self.context.need("model").folder, self.context.ranks
        return Scorer(load_model(folder).to(ranks.device), Tokenizer(folder), ranks, self.settings["context"])

    def held_out(self, source: str) -> HeldOut:
        """Return the held-out examples of a source of media, as this model reads them."""
        model = MediaModel(self._scorer.model, self._scorer.tokenizer)
        return HeldOut(Clips(self.context.need(f"clips:{source}").folder), model)

    def _media_score(self, source: str) -> Score | None:
        return self.held_out(source).score(self.context.ranks)

    def _labelled_scorer(self, name: str) -> Scorer:
        return replace(self._scorer, label=f"{self.context.spec.name} on {name}")

    @cached_property
    def _token_counts(self) -> NDArray[np.int64] | None:
        return self.training.token_counts(self._scorer.tokenizer.size)

    def _validation_work(self, source: str) -> _Work:
        texts, sampled = sample_of(validation_texts(self.context, source), self.settings["validation_bytes"])
        if not texts:
            return _Work(lambda seen: None)

        def score(seen: Seen) -> Score:
            result = text_score(self._labelled_scorer(source), texts, None, Subsets(seen), self._token_counts)
            return _tagged(result, task="validation", sampled=sampled)

        return _Work(score, TextProbe(texts, self.training.length))

    def _eval_work(self, name: str, entry: Eval, language: str | None) -> _Work:
        paths = entry.paths()
        tags: dict[str, Any] = {"task": entry.task, "limit": entry.limit, **self._chat_figure(entry)}
        if language:
            tags["language"] = language
        entry = self._as_it_can_be_asked(name, entry)
        scorer = self._labelled_scorer(name if language is None else f"{name}.{language}")
        data = EvalSet(name, entry, lambda key: files(self.context, f"evals.{name}.{key}", paths[key]))
        asks = entry.task in QUESTION_TASKS
        items: list[Any] = data.questions() if asks else data.texts(language)
        if data.empty_prompts:
            count, first = len(data.empty_prompts), data.empty_prompts[0]
            warn(f"evals.{name}: {count:,} of the prompts are empty, and are scored so. The first is {first}.")
            tags["empty_prompts"] = count

        def score(seen: Seen) -> Score:
            subsets = Subsets(seen, data.groups)
            if asks:
                result = QUESTION_TASKS[entry.task](scorer, entry, items, subsets)
            else:
                result = text_score(scorer, items, entry.stride, subsets, self._token_counts)
            return _tagged(result, **tags, dropped=dict(data.dropped))

        return _Work(score, (QuestionProbe if asks else TextProbe)(items, self.training.length))


def _unsearched(score: Callable[..., Score | None], *arguments: Any) -> Callable[[], _Work]:
    """Return the work of a score whose items are not known beforehand, or are no text."""
    return lambda: _Work(lambda seen: score(*arguments))


def _stored_score(file: Path) -> Score:
    stored = read_json(file, 1)
    return Score(stored["figures"], np.array(stored["items"]))


def _tagged(score: Score, **figures: Any) -> Score:
    """Return the score with more figures, which come before its own."""
    return replace(score, figures=figures | score.figures)


def _earlier_scores(context: Context) -> dict[str, Score]:
    """Return the scores in this stage's earlier results, by the hash of what decided each."""
    # Only the leader searches the store, so that all ranks agree on which scores are left to compute together.
    folders = context.ranks.lead(lambda: _earlier_results(context))
    known = {}
    for folder in folders:
        earlier = Scores.read(Path(folder))
        for name, score in earlier.evals.items():
            known[earlier.keys[name]] = score
    return known


def _earlier_results(context: Context) -> list[str]:
    """Return the folders of the store's other results of this stage. `lehr discard` deletes those too."""
    folders = []
    for file in context.project.work.glob("*/built-*/scores.json"):
        fingerprint = file.parent.parent.name
        entry = Entry(context.project, context.spec.id, fingerprint)
        record = entry.folder / "stage.json"
        if not record.exists() or read_json(record)["stage"] != context.spec.id:
            continue
        found = entry.verified(file.parent, context.code)
        if found and found.manifest["spec"]["revision"] == context.spec.revision:
            folders.append(str(found.folder))
    return folders
