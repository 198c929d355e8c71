"""Score a model, and draw a few samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lehr.analysis.scores import Score, Scores
from lehr.console import warn
from lehr.data.corpus.leaks import Mask
from lehr.data.media.clips import Clips
from lehr.data.tokens.tokenizer import Tokenizer, require_embeddings
from lehr.disk import digest, read_json
from lehr.evaluate.items import EvalSet, sample_of
from lehr.evaluate.media_scores import MediaScorer
from lehr.evaluate.scorer import Scorer
from lehr.evaluate.tasks import QUESTION_TASKS, Subsets, text_score
from lehr.inference.generate import Completion, NotFinite, Sampler, complete
from lehr.inference.media_model import MediaModel
from lehr.model.devices import varying_shapes
from lehr.model.load_model import load_model
from lehr.params.methods import METHODS
from lehr.params.results import OPEN_BOOK, Eval
from lehr.params.synthetic import synthetic_name
from lehr.pipeline.context import Context
from lehr.pipeline.spec import Artefact
from lehr.pipeline.stages.shared.inputs import eval_set, files, validation_texts
from lehr.pipeline.stages.shared.training_data import TrainingData
from lehr.pipeline.store.contents import StoreContents
from lehr.pipeline.store.entries import Entry
from lehr.train.precision import allow_tf32, choose_precision

_TEMPERATURE = 0.8


@dataclass(frozen=True)
class _Data:
    """The texts or the questions of one score."""

    items: list[Any]
    tags: dict[str, Any]
    """Figures that describe them."""
    entry: Eval
    groups: list[str] | None = None
    searched: list[Any] | None = None
    """What to look for in the training data, if not the items."""


@dataclass(frozen=True)
class _Job:
    """How to get a score: `read` its items for a `Scorer`, or else `compute` it in another way."""

    decided_by: Any
    """All that decides it, apart from the model."""
    read: Callable[[], _Data | None] = lambda: None
    compute: Callable[[], Score | None] = lambda: None


def run(context: Context) -> dict[str, Any]:
    """Write scores.json and items.safetensors. A score that an earlier result of this stage has is taken from it."""
    if context.share:
        TrainingData(context).seen(list(_item_sets(context)))
        return {}
    # Scores are compared to a thousandth of a bit, and bf16's rounding would show in them. TF32's is 8 times finer.
    allow_tf32(context.ranks.device, context.runtime.precision)
    evaluation = _Evaluation(context)
    training = evaluation.training
    jobs = dict(evaluation.jobs())
    lineage = [context.digest(role) for role in context.spec.needs if not role.startswith(("source:", "clips:"))]
    model_key = [lineage, training.length, training.unchecked, context.settings["context"]]
    model_key += [context.settings[key] for key in ("prompt_context", "quantize") if key in context.settings]
    keys = {name: digest([model_key, job.decided_by]) for name, job in jobs.items()}
    known = _earlier_scores(context)

    # All items are read first, so that one search of the training data serves them all.
    data = {name: read for name, job in jobs.items() if keys[name] not in known and (read := job.read())}
    seen = dict(zip(data, training.seen([each.searched or each.items for each in data.values()]), strict=True))
    for source in seen.keys() & training.retold:
        seen[source][:] = True
    scores = Scores()
    for name, key in keys.items():
        with varying_shapes():
            score = evaluation.score(name, data[name], seen[name]) if name in data else known.get(key)
            score = score or jobs[name].compute()
        if score:
            scores.evals[name] = _tagged(score, unchecked=training.unchecked) if score.seen is not None else score
            scores.keys[name] = key
    if context.ranks.leader:
        scores.samples = evaluation.samples(context.settings["prompts"])
        for media in evaluation.media.values():
            scores.samples += media.samples()
        scores.write(context.out)
    return {}


def _item_sets(context: Context) -> Iterator[list[Any]]:
    """Yield the texts or the questions of each score, for the jobs that search the training text ahead of the stage."""
    yield from (data.items for source in context.settings["sources"] if (data := _validation_data(context, source)))
    for name, values in context.settings["evals"].items():
        entry = Eval.model_validate(values)
        languages = [*entry.languages, *([] if entry.task in ("lm_eval", "parallel") else [None])]
        if synthetic_name(entry.path) is None:
            yield from (_read_items(context, name, entry, language)[0] for language in languages)


def _validation_data(context: Context, source: str) -> _Data | None:
    texts, sampled = sample_of(validation_texts(context, source), context.settings["validation_bytes"])
    return _Data(texts, {"task": "validation", "sampled": sampled}, Eval(path=source)) if texts else None


def _read_items(context: Context, name: str, entry: Eval, language: str | None) -> tuple[list[Any], EvalSet]:
    data = eval_set(context, name, entry)
    return data.questions() if entry.task in QUESTION_TASKS else data.texts(language), data


class _Evaluation:
    """The scores and samples of one model."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.settings = context.settings
        self.training = TrainingData(context)
        model = load_model(context.need("model").folder, quantize=self.settings.get("quantize"))
        model.to(context.ranks.device)
        if choose_precision(context.runtime.precision, context.ranks.device, model.profile.width) == "bf16":
            model.decode_in_bf16()
        tokenizer = Tokenizer(context.need("model").folder)
        self.scorer = Scorer(model, tokenizer, context.ranks, self.settings["context"])
        self.media = {
            role.removeprefix("clips:"): MediaScorer(Clips(context.need(role).folder), MediaModel(model, tokenizer))
            for role in context.spec.needs
            if role.startswith("clips:")
        }

    def jobs(self) -> Iterator[tuple[str, _Job]]:
        """Yield the name and the job of each score."""
        context = self.context
        for source in self.settings["sources"]:
            decided_by = [context.digest(f"source:{source}"), self.settings["validation_bytes"]]
            yield source, _Job(decided_by, read=partial(_validation_data, context, source))
        for source, media in self.media.items():
            yield source, _Job(context.digest(f"clips:{source}"), compute=partial(media.score, context.ranks))
        for name, values in self.settings["evals"].items():
            entry = Eval.model_validate(values)
            decided_by = [values, {key: context.spec.files.get(f"evals.{name}.{key}") for key in entry.paths()}]
            if synthetic_name(entry.path) and not files(context, "", str(entry.path))[0].size:
                continue  # Its stage has said that there are no test questions.
            if entry.task == "lm_eval":
                yield from self._harness_jobs(name, entry)
            elif entry.task != "parallel":
                yield name, _Job(decided_by, read=partial(self._eval_data, name, entry))
            if entry.passage:
                yield name + OPEN_BOOK, _Job([decided_by, OPEN_BOOK], read=partial(self._open_book_data, name, entry))
            for language in entry.languages:
                read = partial(self._eval_data, name, entry, language)
                yield f"{name}.{language}", _Job([decided_by, language], read=read)
        for method in METHODS.values():  # Some scores can be had only in training, which leaves them with the model.
            file = context.need("model").folder / str(method.score_file)
            if method.score and file.exists():
                yield method.score, _Job(file.name, compute=partial(_stored_score, file))

    def _harness_jobs(self, name: str, entry: Eval) -> Iterator[tuple[str, _Job]]:
        """Each task is a job of its own, so that adding one does not run the others again."""
        from lehr.evaluate.harness import Harness

        if entry.include_path:  # This checks that the task files are still those that were planned.
            files(self.context, f"evals.{name}.include_path", entry.include_path)
        pins = [pin for key, pin in self.context.spec.files.items() if key.startswith(f"evals.{name}.")]
        settings = {key: value for key, value in entry.chosen().items() if key != "tasks"}
        entry, tags = self._as_asked(name, entry)
        harness = Harness(name, entry, self.context.project.home, lambda questions: self.training.seen([questions])[0])

        def score(task: str) -> Score:
            scorer = self._labelled(f"{name}.{task}", asks=True)
            return _tagged(harness.score(scorer, task, self.scorer.context), **tags)

        for task in entry.tasks:
            yield f"{name}.{task}", _Job([settings, pins, task], compute=partial(score, task))

    def _eval_data(self, name: str, entry: Eval, language: str | None = None) -> _Data:
        entry, tags = self._as_asked(name, entry)
        if language:
            tags["language"] = language
        items, data = _read_items(self.context, name, entry, language)
        if empty := data.empty_prompts:
            warn(f"evals.{name}: {len(empty):,} of the prompts are empty, and are scored so. The first is {empty[0]}.")
            tags["empty_prompts"] = len(empty)
        return _Data(items, tags | {"dropped": dict(data.dropped)}, entry, data.groups)

    def _open_book_data(self, name: str, entry: Eval) -> _Data:
        """A question counts as seen if it was seen without its passage, so the two scores are of the same questions."""
        return replace(self._eval_data(name, entry.with_passage()), searched=self._eval_data(name, entry).items)

    def _as_asked(self, name: str, entry: Eval) -> tuple[Eval, dict[str, Any]]:
        """Return an entry as this model can be asked it, and the figures that say how that is."""
        tags: dict[str, Any] = {"task": entry.task, "limit": entry.limit}
        if entry.chat:
            tags["chat_template"] = self.scorer.chat is not None
        if entry.chat and self.scorer.chat is None:  # Such as the base of a fine-tune.
            warn(f"evals.{name}: {self.context.spec.name} has no chat template, so it is asked in raw text.")
            entry = entry.model_copy(update={"chat": False, "system": None, "match": entry.matching})
        return entry, tags

    def score(self, name: str, data: _Data, seen: Mask) -> Score:
        """Score the model on texts or questions, given which of them it was trained on."""
        scorer, subsets = self._labelled(name, asks=data.entry.task in QUESTION_TASKS), Subsets(seen, data.groups)
        if data.entry.task in QUESTION_TASKS:
            score = QUESTION_TASKS[data.entry.task](scorer, data.entry, data.items, subsets)
        else:
            score = text_score(scorer, data.items, data.entry.stride, subsets, self._token_counts)
        return _tagged(score, **data.tags)

    def samples(self, prompts: list[str]) -> list[dict[str, Any]]:
        """Let the model continue some prompts, which it sees as the starts of documents."""
        model, tokenizer = self.scorer.model, self.scorer.tokenizer
        starts = [[tokenizer.boundary, *tokenizer.encode(prompt)] for prompt in prompts]
        require_embeddings(tokenizer, model.vocab_size, starts)
        completions = [Completion(start, self.settings["sample_tokens"]) for start in starts]
        try:
            complete(model, completions, [tokenizer.stop], Sampler(_TEMPERATURE))
        except NotFinite:
            warn(f"{self.context.spec.id}: the model's output is not finite, so it gives no sample.")
        texts = [tokenizer.decode(completion.ids) for completion in completions]
        return [{"prompt": prompt, "text": text} for prompt, text in zip(prompts, texts, strict=True)]

    def _labelled(self, name: str, asks: bool) -> Scorer:
        """Return the scorer of one score. One that `asks` questions may read more at once than one of texts."""
        context = self.settings.get("prompt_context", self.scorer.context) if asks else self.scorer.context
        return replace(self.scorer, context=context, label=f"{self.context.spec.name} on {name}")

    @cached_property
    def _token_counts(self) -> NDArray[np.int64] | None:
        return self.training.token_counts(self.scorer.tokenizer.size)


def _stored_score(file: Path) -> Score:
    stored = read_json(file, 1)
    return Score(stored["figures"], np.array(stored["items"]))


def _tagged(score: Score, **figures: Any) -> Score:
    """Return the score with more figures, which come before its own."""
    return replace(score, figures=figures | score.figures)


def _earlier_scores(context: Context) -> dict[str, Score]:
    """Return the scores in the store's other results of this stage, by their keys. `lehr discard` deletes those too."""
    project, spec = context.project, context.spec

    def is_usable(result: Artefact) -> bool:
        has_scores = "scores.json" in result.manifest["files"] and result.manifest["spec"]["revision"] == spec.revision
        return has_scores and Entry.of(project, result).verified(result.folder, context.code) is not None

    def search() -> list[str]:
        return [str(result.folder) for result in StoreContents(project).results(spec.id) if is_usable(result)]

    # Only the leader searches the store, so that all ranks agree on which scores are left to compute together.
    earlier = [Scores.read(Path(folder)) for folder in context.ranks.lead(search)]
    return {scores.keys[name]: score for scores in earlier for name, score in scores.evals.items()}
