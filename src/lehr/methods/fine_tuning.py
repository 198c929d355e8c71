"""What every fine-tuning method shares: its examples, its learning rate, and what it saves and reports."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import takewhile
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch

from lehr.analysis.intervals import Array, Scored, difference, pooled, standard_error
from lehr.analysis.scores import Score, finite
from lehr.console import say, warn
from lehr.data.sft.chat import listed_stops
from lehr.data.sft.examples import Encoder, Example
from lehr.data.tokens.tokenizer import Tokenizer, require_embeddings, vocabulary_digest
from lehr.disk import read_json, write_json
from lehr.errors import LehrError, about
from lehr.hardware import example_tokens
from lehr.inference.generate import Completion, complete
from lehr.model.devices import DTYPES
from lehr.model.language_model import LanguageModel
from lehr.model.load_model import load_model
from lehr.params.methods import OTHER_TOKENIZER, FineTune, method_of
from lehr.params.optimizer import COOLED_SHARE, OptimizerSettings
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared.inputs import example_files, pieces
from lehr.pipeline.stages.shared.trainer import Trainer
from lehr.train.job import Evaluator, Objective
from lehr.train.loaders.pairs_feed import PairsFeed, example_losses, packed_width
from lehr.train.optim.fine_tuning import require_mamba_kernels

_SMALL_WIDTH = 576  # That of the model on which `Pace.lr_factor` was tried. A wider one takes a lower rate.
_MAX_TOKENS = 64  # Of a reply for the report.
_SPARE_TOKENS = 8  # A reply is cut at twice the length of the wanted one, and this many more.

FeedOfExamples = TypeVar("FeedOfExamples", bound=PairsFeed)


class FineTuning(Trainer):
    """A fine-tune whose model is loaded and whose examples are read. Its method then calls `tune`."""

    settings: FineTune

    def __init__(self, context: Context, settings: FineTune) -> None:
        super().__init__(context, settings, context.need("model").folder, f"{context.spec.kind}.{context.spec.name}")
        self.method = method_of(settings)
        self.move_to_device()
        if settings.require_kernels:
            require_mamba_kernels(self.model, context.ranks.device)
        self.other_models = {setting: self._other_model(setting) for setting in self.method.other_models}
        """Such as a teacher, frozen. They read the same batches."""
        models = [self.model, *self.other_models.values()]
        self.packed = min(map(packed_width, models)) if settings.packing else 0
        """The longest packed row, or 0 for no packing."""

        max_length = min(settings.max_length or self.model.context, *(model.context for model in models))
        self.encoder: Encoder[Any] = self.method.encoder_class()(settings, self.tokenizer, max_length)
        self.training, self.held_out = self._read()
        self.pace = settings.pace(len(self.training), fmean(item.sides[0].loss.sum() for item in self.training))
        # Its FLOPs, and so its utilisation, go by the examples' length, which is mostly far below the context.
        self.model.training_length = round(fmean(len(side.ids) for item in self.training for side in item.sides))
        sequences = (side.ids for item in self.training + self.held_out for side in item.sides)
        require_embeddings(self.tokenizer, self.model.vocab_size, sequences)
        self.scored_in_training = sorted(self.held_out, key=lambda item: item.key)[: settings.eval_examples]
        """The held-out examples that `eval_every` scores. Their keys are hashes, so this is a fixed sample."""

    def _read(self) -> tuple[list[Any], list[Any]]:
        """Return the training set and the validation set."""
        context, key, settings, encoder = self.context, self.key, self.settings, self.encoder
        listed, validation_files = example_files(context, context.spec, settings)
        deciding = [context.spec.kind, context.code.hash, context.digest("model"), context.spec.files]
        deciding.append(context.settings | {"stop_after": None})
        training, validation = encoder.sets(listed, validation_files, replace(pieces(context), salt=deciding))
        report = encoder.reader.report()
        if not training:
            raise LehrError(f"params.yaml: {key}.{settings.pairs_key}: no example is left. {' '.join(report)}")
        self._require_most()
        if validation_files and not (validation or encoder.seen):
            raise LehrError(f"params.yaml: {key}.validation: no example is left. {' '.join(report)}")
        for sentence in report:
            warn(f"{key}: {sentence}")
        if encoder.seen:
            say(f"{context.spec.name}: {encoder.seen:,} held-out records are trained on too, and so are not scored")
        return training, validation

    def _require_most(self) -> None:
        with about(f"params.yaml: {self.key}"):
            self.encoder.reader.require_most()

    def _other_model(self, setting: str) -> LanguageModel:
        folder = self.context.need(setting).folder
        if vocabulary_digest(read_json(folder / "tokenizer.json")) != vocabulary_digest(
            read_json(self.origin / "tokenizer.json")
        ):
            raise LehrError(f"params.yaml: {self.key}.{setting}: {OTHER_TOKENIZER}")
        model = load_model(folder, DTYPES[self.precision], self.settings.quantize_of(setting))
        return model.requires_grad_(False).to(self.context.ranks.device)

    def feed(self, feed_class: type[FeedOfExamples], **more: Any) -> FeedOfExamples:
        """Make a feed of the training examples, with `more` for a subclass that takes more arguments."""
        return feed_class(self.training, self.pace.epochs, self.pace.batch, self.settings.seed, self.packed, **more)

    def tune(
        self, feed: PairsFeed, objective: Objective, evaluator: Evaluator, lr_share: float = 1.0
    ) -> dict[str, Any]:
        """Train, write the model, and return the manifest's facts. `lr_share` scales the default learning rate."""
        context, settings, model, encoder = self.context, self.settings, self.model, self.encoder
        ranks = context.ranks
        counts = f"{len(self.training):,} examples, {len(self.held_out):,} held out"
        if feed.replayed:
            counts += f", and {feed.replayed:,} of its own replies in each epoch"
        say(f"{context.spec.name}: {counts}; {feed.steps:,} steps")
        if ranks.device.type == "cpu" and context.runtime.micro_batch == "auto":
            feed.most = example_tokens(len(model.layers()), model.head_weight().shape[1])
        asks = ranks.leader and not self.is_sharded  # A model that needs sharding fits no one device.
        prompts = [item.sides[0] for item in self.held_out]
        replies = Replies(prompts, settings.replies if asks else 0, self.tokenizer, encoder.stops())
        if settings.samples_a_prompt:  # What the data has is only the answer, and not the whole reply.
            replies.limits = [_MAX_TOKENS] * len(replies.limits)
        replies.ask(model, "before")

        if settings.lora:
            self.add_lora(settings.lora.model_copy(update={"embeddings": self._adapts_embeddings()}))
        if settings.lr == "auto" and model.profile.transformers:  # lehr's own models have a high rate in any case.
            lr_share *= max(1, self.pace.lr_factor * min(1, _SMALL_WIDTH / model.profile.width) ** 0.5)
        lr = settings.lr if isinstance(settings.lr, float) else self.tuning_rate(lr_share, capped=settings.lr == "auto")
        optimizer = OptimizerSettings(
            name="adamw", lr=lr, betas=settings.betas, weight_decay=settings.weight_decay, clip=settings.clip
        )
        template = encoder.chat.source if encoder.chatted else None
        facts = self.train(feed, optimizer, feed.steps, template, objective=objective, evaluator=evaluator)

        # A cosine of a few steps takes its last one well above its floor. Still, no more can be done to cool it.
        if facts["steps"] == feed.steps and facts["status"] == "done" and "kept_step" not in facts:
            facts["cooled"] = facts["cooled"] or settings.floor <= COOLED_SHARE
        if facts["status"] != "done":
            say(f"In a fine-tune these settings are {self.key}.lr (now {lr:.2g}), warmup and clip.")
        elif ranks.leader:
            replies.ask(model, "after")
            facts["replies"] = replies.rows
            self.save()
            encoder.save(context.out)
        return {
            "hardware": "{ranks} × {device}".format_map(facts["runtime"]),
            "hours": round(facts["train_seconds"] / 3600, 6),
            **facts,
            **model.sizes(),
            **self.tuning_facts(),
            **self._example_facts(facts["out_of_memory"]),
            "planned_steps": feed.steps,
            "lr": lr,
            "pace": {"epochs": self.pace.epochs, "batch_examples": self.pace.batch, "replayed": feed.replayed},
            "packed": bool(self.packed),
        }

    def _adapts_embeddings(self) -> bool:
        if self.settings.adapt_embeddings != "auto":
            return self.settings.adapt_embeddings
        # The chat template may end a turn with a token that pretraining never showed. A frozen head could not tell that
        # token from the other unused ones.
        new_stop_token = self.encoder.stops() != listed_stops(self.tokenizer)
        return new_stop_token and any(isinstance(module, torch.nn.Embedding) for module in self.model.modules())

    def _example_facts(self, out_of_memory: Sequence[int]) -> dict[str, Any]:
        """Count the records and the examples, and stop if too few were taught. `out_of_memory` indexes `training`."""
        reader = self.encoder.reader
        unfit = [self.training[index].sides[0].where for index in out_of_memory if index < len(self.training)]
        for where in dict.fromkeys(unfit):
            reader.drop("out of memory", f"{where}.")
        self._require_most()
        counts = {"train": len(self.training), "validation": len(self.held_out), "dropped": dict(reader.dropped)}
        return {
            "records": {"read": reader.read, "seen": self.encoder.seen},
            "examples": counts,
            "out_of_memory_examples": unfit,
        }

    def write_score(self, score: Score) -> None:
        """Leave the method's own `score` in the model's folder, for the evaluation to report."""
        assert self.method.score_file and score.items is not None
        if self.context.ranks.leader:
            stored = {"format": 1, "figures": finite(score.figures), "items": score.items.tolist()}
            write_json(self.context.out / self.method.score_file, stored, indent=None)


def disable_dropout(model: LanguageModel) -> None:
    """Switch off a downloaded model's own dropout, as TRL does. Its noise would drown what is learnt."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith("dropout") and isinstance(value, float):  # Attention keeps its rate as a number.
                setattr(module, name, 0.0)


class CompletionLoss(Evaluator):
    """The loss on held-out completions, in nats a token. Each example's is kept, so that the change can be paired."""

    def __init__(self, tuning: FineTuning) -> None:
        self.tuning = tuning
        self.size = len(tuning.scored_in_training)
        self.untrained: Array | None = None

    def before(self, model: LanguageModel) -> None:
        """Score all held-out examples."""
        self.untrained = self._of_all(model)

    def scores(self, model: LanguageModel) -> dict[str, float]:
        """Score the fixed sample."""
        nats, tokens = self._losses(model, self.tuning.scored_in_training)
        return {"completion": float(nats.sum() / tokens.sum()) if len(tokens) else np.nan}

    def after(self, model: LanguageModel) -> dict[str, Any]:
        """Return both losses and their standard errors, and the second less the first with its 95% interval."""
        before, after = self.untrained, self._of_all(model)
        loss = {"before": _mean(before), "after": _mean(after)}
        facts: dict[str, Any] = {"completion_loss": loss}
        if before is None or after is None:
            return facts
        name = self.tuning.context.spec.name
        say(f"{name}: the held-out completion loss went from {loss['before']:.4f} to {loss['after']:.4f}")
        facts["completion_stderr"] = {"before": standard_error(*before), "after": standard_error(*after)}
        if np.array_equal(before[1], after[1]):  # Or else some examples fitted in memory only once.
            facts["completion_change"] = asdict(difference([Scored(before[:1], after[:1], before[1])], paired=True))
            facts["completion_blocks"] = pooled(after)  # For comparing it with another fine-tune on the same examples.
        return facts

    def _of_all(self, model: LanguageModel) -> Array | None:
        losses = self._losses(model, self.tuning.held_out)
        return losses if losses[1].sum() and np.isfinite(losses).all() else None

    def _losses(self, model: LanguageModel, examples: Sequence[Example]) -> Array:
        """Return [2, examples]: the summed loss of each one that fits in memory, and its tokens that carry loss."""
        losses = example_losses(model, examples, self.tuning.context.ranks, self.tuning.packed)
        if left_out := len(examples) - len(losses):
            warn(f"{left_out:,} held-out examples do not fit in memory, and are left out of the score.")
        return np.array([list(losses.values()), [examples[index].loss.sum() for index in losses]], dtype=float)


def _mean(losses: Array | None) -> float | None:
    return None if losses is None else float(losses[0].sum() / losses[1].sum())


class Replies:
    """A model's greedy replies to a few held-out prompts, from before and after its fine-tuning."""

    def __init__(self, held_out: Sequence[Example], count: int, tokenizer: Tokenizer, stops: list[int]) -> None:
        self.tokenizer = tokenizer
        self.stops = stops
        by_prompt = {example.key: example for example in reversed(held_out) if example.question}
        examples = [by_prompt[key] for key in sorted(by_prompt)[:count]]  # The keys are hashes: a fixed random sample.
        self.prompts: list[list[int]] = []
        self.limits: list[int] = []
        self.rows: list[dict[str, str]] = []
        """For each prompt: its text, the reply that the data wants, and each reply so far."""
        for example in examples:
            start = int(np.flatnonzero(example.loss[1:] & ~example.loss[:-1])[-1]) + 1  # Where the last reply starts.
            wanted = list(takewhile(lambda token: token not in stops, example.ids[start:].tolist()))
            self.prompts.append(example.ids[:start].tolist())
            self.limits.append(min(_MAX_TOKENS, 2 * len(wanted) + _SPARE_TOKENS))
            self.rows.append({"prompt": example.question, "wanted": self._text(wanted, _MAX_TOKENS)})

    def ask(self, model: LanguageModel, when: str) -> None:
        """Add a model's reply to each row, under the key `when`."""
        completions = [Completion(prompt, limit + 1) for prompt, limit in zip(self.prompts, self.limits, strict=True)]
        for row, ids, limit in zip(
            self.rows, complete(model.eval(), completions, self.stops), self.limits, strict=True
        ):
            row[when] = self._text(ids, limit)

    def _text(self, ids: list[int], limit: int) -> str:
        return self.tokenizer.decode(ids[:limit]) + ("…" if len(ids) > limit else "")
