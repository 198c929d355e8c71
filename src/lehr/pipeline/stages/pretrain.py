"""Train on a mixture: a run from scratch, a cooldown or a phase."""

import time
from collections.abc import Iterator, Mapping, Sized
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lehr.console import say, warn
from lehr.data.media.clips import Clips
from lehr.data.media.codecs import codec_file
from lehr.data.tokens.shards import Shard
from lehr.data.tokens.stream import Mixture, Windows, count_bigrams, count_tokens
from lehr.data.tokens.tokenizer import Tokenizer, require_embeddings, text_can_exceed
from lehr.disk import link
from lehr.errors import LehrError, about, nearest
from lehr.evaluate.media_scores import MediaScorer
from lehr.evaluate.scorer import first_texts, score_text
from lehr.inference.media_model import MediaModel
from lehr.model.language_model import LanguageModel
from lehr.model.media import Multimodal
from lehr.model.transformer import Transformer
from lehr.params.optimizer import snap
from lehr.params.training import TrainingConfig, repeat_warnings, tokens_in_epochs
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared.inputs import training_windows, validation_texts
from lehr.pipeline.stages.shared.replay import own_text
from lehr.pipeline.stages.shared.trainer import Trainer
from lehr.train import counted_start
from lehr.train.checkpoint.on_disk import Checkpoint
from lehr.train.job import Evaluator, Regularisation, objective_of
from lehr.train.loaders.feed import COUNTED_TOKENS, Feed, MixtureFeed, SampledFeed, ShortFirstFeed
from lehr.train.loaders.media_feed import Examples, MediaFeed
from lehr.train.optim.optimizers import with_scaled_rates
from lehr.train.ranks import Ranks

_MOST_OVERLONG = 0.05  # The share of a source of media that may be left out. Under `recipe: null`, any may.
_REPLAY = "its replay"  # Its name in the log, which no source can have.
_SCORED_IN_TRAINING = 256  # Examples of each source of media.


def run(context: Context) -> dict[str, Any]:
    """Write the model, its tokenizer, its log and the checkpoints that it keeps."""
    config = TrainingConfig.model_validate(context.settings)
    trainer = Trainer(context, config, _origin(context), f"phases.{context.spec.name}", config.model)
    model = trainer.model
    model.extend_context(config.context)  # A phase may train on longer sequences than its parent did.
    windows = training_windows(context, config)
    if text_can_exceed(trainer.tokenizer, model.vocab_size):
        require_embeddings(trainer.tokenizer, model.vocab_size, _local_tokens(windows))
    media = MediaTraining(context, config, model, trainer.tokenizer) if config.senses else None
    if media:
        model = trainer.model = media.model
    _freeze(model, config, trainer.key)

    # Only here is the text's exact size known, by which `epochs` and the recipe go.
    available = _epoch_tokens(windows, config)
    replay = _replay(trainer, config, sum(available.values()))
    replay_share = config.replay if replay else 0
    if config.length:
        sizes = available | _epoch_tokens(media.sources if media else {}, config)
        tokens = tokens_in_epochs(config.length.epochs, config.mixture, sizes) / (1 - replay_share)
        with about(f"params.yaml: {trainer.key}.schedule.decay"):
            config = config.with_steps(snap(tokens, config.batch_tokens))
    parameters = model.sizes()["parameters"]
    regularisation = partial(_regularisation, config, parameters, available)
    config = config.settled(parameters, available, config.curve.steps)
    _warn_of_repeats(context, config)
    if config.lora:
        trainer.add_lora(config.lora)
        optimizer = config.optimizer.model_copy(update={"lr": config.optimizer.lr or trainer.tuning_rate()})
        config = config.model_copy(update={"optimizer": optimizer})

    counting_started = time.perf_counter()
    if config.counted_start and not config.branch:  # A cooldown's weights come from its trunk.
        _start_from_counts(model, config, windows, context.ranks)
    weights = dict(config.mixture)
    if replay:
        windows[_REPLAY], weights[_REPLAY] = replay, sum(weights.values()) * replay_share / (1 - replay_share)
    feed = _feed(context.spec.name, config, windows, Mixture(weights, config.data_seed), media, model.vocab_size)
    counting_seconds = time.perf_counter() - counting_started
    is_scored = config.marks.evals or config.marks.snapshots
    facts = trainer.train(
        feed,
        with_scaled_rates(config.optimizer, counted_start.LR_SHARES) if config.counted_start else config.optimizer,
        config.curve.steps,
        objective=objective_of(config.objective),
        evaluator=Validation(context, config, trainer.tokenizer, media) if is_scored else None,
        branch=_trunk_checkpoint(context) if config.branch else None,
        keep_optimizer=config.keep_optimizer,
        average_weights=config.average_weights,
        regularisation=regularisation,
    )

    if config.counted_start or config.sampled_softmax:  # Counting is a part of what training takes.
        facts["counting_seconds"] = round(counting_seconds, 3)
        facts["train_seconds"] = round(facts["train_seconds"] + counting_seconds, 3)
    if config.replay:
        facts["replay"] = replay_share
    if config.recipe:
        facts["recipe"] = config.recipe_values()
    if config.length:
        facts["planned_steps"] = config.curve.steps
    if config.lora or config.moments != "fp32":
        facts |= trainer.tuning_facts()
    if context.ranks.leader and facts["status"] == "done":
        trainer.save()
        if media:
            media.publish()
    return facts | model.sizes() | (media.facts() if media else {})


def _origin(context: Context) -> Path:
    """Return the folder that has the tokenizer. A phase, or a cooldown of one, also starts from its weights."""
    tokenizer = context.gated["tokenizer"]
    if "base" not in context.spec.needs:
        return tokenizer.folder
    base = context.need("base")
    # A second command at once could leave the shards with another tokenizer than the model's.
    if base.manifest["files"].get("tokenizer.json") != tokenizer.manifest["files"].get("tokenizer.json"):
        raise LehrError(f"{context.spec.id}: its tokenizer has been replaced meanwhile. Run the pipeline again.")
    return base.folder


def _replay(trainer: Trainer, config: TrainingConfig, text_tokens: float) -> Windows | None:
    """Return a phase's general text. It goes by the size of the text, so that a longer phase starts the same."""
    if not config.replay:
        return None
    trainer.move_to_device()
    count = int(min(512, max(32, text_tokens / 200)))
    text = own_text(trainer, count, if_it_chats=bool(config.recipe and "replay" in config.recipe.sets))
    return Windows(_REPLAY, [text], config.context, config.data_seed, None, shift=True) if len(text) else None


def _trunk_checkpoint(context: Context) -> Checkpoint:
    """Find the checkpoint that a cooldown starts from. Its name ends in a hash, so the spec has only a pattern."""
    need = context.spec.needs["model"]
    for folder in context.need("model").folder.glob(need.folder):
        if Checkpoint(folder).full:
            return Checkpoint(folder)
    raise LehrError(
        f"{context.spec.id} starts from a checkpoint of {need.stage} that `lehr gc --checkpoints` has deleted. "
        f"To train that model again, run `lehr discard {need.stage}`."
    )


def _local_tokens(windows: Mapping[str, Windows]) -> Iterator[np.ndarray]:
    """Yield the tokens of each of the mixture's shards that is on this disk."""
    for source in windows.values():
        yield from (shard.read(0, len(shard)) for shard in source.shards if isinstance(shard, Shard))


def _epoch_tokens(sources: Mapping[str, Sized], config: TrainingConfig) -> dict[str, float]:
    return {name: len(sequences) * config.context for name, sequences in sources.items()}


def _regularisation(
    config: TrainingConfig, parameters: int, available: Mapping[str, float], step: int
) -> Regularisation:
    """Return the dropouts and the weight decays of the update that leads to a step."""
    now = config.settled(parameters, available, step)
    return Regularisation(
        dropout=now.dropout,
        embedding_dropout=now.embedding_dropout,
        weight_decay=now.optimizer.weight_decay,
        embedding_decay=now.optimizer.embedding_decay,
        dropout_seed=config.seed + step if config.recipe and config.recipe.name == "auto" else None,
    )


@torch.no_grad()
def _start_from_counts(
    model: LanguageModel, config: TrainingConfig, windows: Mapping[str, Windows], ranks: Ranks
) -> None:
    """Fit the embeddings and the head to the text's bigrams. One rank does, so that all start from the same bits."""
    tables = torch.zeros(2, *model.head_weight().shape)
    if ranks.leader:
        mixture = Mixture(config.mixture, config.data_seed)
        bigrams = count_bigrams(windows, mixture, model.vocab_size, counted_start.COUNTED_TOKENS)
        logits = counted_start.BigramLogits.of(*bigrams, model.vocab_size)
        tables = torch.stack(counted_start.factorise(logits, tables.shape[2], config.seed))
    for module, table in zip(model.token_tables(), ranks.total(tables), strict=True):
        module.weight.copy_(table)


def _feed(
    name: str,
    config: TrainingConfig,
    windows: dict[str, Windows],
    mixture: Mixture,
    media: "MediaTraining | None",
    vocab_size: int,
) -> Feed:
    if media:
        return MediaFeed(windows | media.sources, mixture, config.sequences, config.context, media.usable)
    feed = MixtureFeed(windows, mixture, config.sequences, config.context)
    if config.short_context:
        feed = ShortFirstFeed(feed, *config.short_context)
    if config.sampled_softmax is None:
        return feed
    counts = count_tokens(windows, mixture, vocab_size, COUNTED_TOKENS)
    sampled = SampledFeed(feed, config.sampled_softmax, counts, config.curve, config.data_seed)
    is_the_users = not (config.recipe and "sampled_softmax" in config.recipe.sets)
    if is_the_users and not sampled.pays:
        warn(f"{name}: sampled_softmax would score most of the vocabulary, so it uses the full softmax.")
    return sampled


def _warn_of_repeats(context: Context, config: TrainingConfig) -> None:
    """Before the shards existed, the plan could only guess their size."""
    shards = {source: context.gated.get(f"shards:{source}") for source in config.mixture}
    counted = {source: artefact.facts.get("tokens") for source, artefact in shards.items() if artefact}
    for message in repeat_warnings(context.spec.name, config, counted):
        warn(message)


def _freeze(model: LanguageModel, config: TrainingConfig, key: str) -> None:
    parameters = model.trainable_parts()
    for part in config.freeze:
        # The dots keep `blocks.1` from matching `blocks.10`.
        inside = [parameter for name, parameter in parameters.items() if f"{name}.".startswith(f"{part}.")]
        if not inside:
            # Suggest the outermost parts, and then those one level inside them.
            parts = dict.fromkeys(".".join(name.split(".")[:depth]) for depth in (1, 2) for name in parameters)
            raise LehrError(f"params.yaml: {key}.freeze: the model has no part '{part}'. {nearest(part, parts)}")
        for parameter in inside:
            parameter.requires_grad_(False)


class Validation(Evaluator):
    """Scores the model while it trains, on the same validation data of each source each time."""

    def __init__(
        self, context: Context, config: TrainingConfig, tokenizer: Tokenizer, media: "MediaTraining | None"
    ) -> None:
        self.ranks = context.ranks
        self.tokenizer = tokenizer
        self.size = config.eval_tokens
        self.texts = {
            name: first_texts(validation_texts(context, name), tokenizer, self.size)
            for name in config.mixture
            if not (media and name in media.sources)
        }
        self.clips = media.held_out() if media else {}

    def scores(self, model: LanguageModel) -> dict[str, float]:
        """Return each text's bits per byte, and the loss on each source of media."""
        texts = {name: texts for name, texts in self.texts.items() if texts}
        with torch.autocast("cpu", enabled=False):  # On a CPU, these scores do not depend on what units it has.
            scores = {name: score_text(model, self.tokenizer, each, self.ranks)["bpb"] for name, each in texts.items()}
        return scores | {name: held_out.loss(self.ranks) for name, held_out in self.clips.items()}


class MediaTraining:
    """A model with the media adapters that its training calls for, and the media sources of its mixture."""

    def __init__(self, context: Context, config: TrainingConfig, base: LanguageModel, tokenizer: Tokenizer) -> None:
        assert config.senses is not None
        assert isinstance(base, Transformer)
        self.context = context
        folders = {role: artefact.folder for role, artefact in context.gated.items()}
        self.model, self.added = Multimodal.grown(base, config.senses)
        if self.added and not config.branch:  # A cooldown's adapters are not new: its trunk's checkpoint fills them.
            say(f"{context.spec.name}: new adapters: {', '.join(self.added)}")
        self.codecs = {kind: folders[f"codec:{kind}"] for kind in ("audio", "video") if f"codec:{kind}" in folders}
        self.usable = MediaModel(self.model, tokenizer, self.codecs)
        self.clips = {name: Clips(folders[f"clips:{name}"]) for name in config.mixture if f"clips:{name}" in folders}
        self.sources: dict[str, Examples] = {}
        for name, clips in self.clips.items():
            tasks = config.senses.tasks(clips.modality)
            captions = folders[f"captions:{name}"]
            source = Examples(name, clips, captions, tasks, config.context, config.data_seed, config.shuffle_shards)
            self.sources[name] = source
            if config.recipe and source.overlong > _MOST_OVERLONG * (source.overlong + source.order.size):
                raise LehrError(
                    f"{context.spec.name}: {source.overlong} examples of {name} are too long for a context of "
                    f"{config.context}. Raise it to {source.longest}, or drop long clips in the `media` block."
                )
            if source.overlong:
                warn(f"{context.spec.name}: {source.overlong} examples of {name} are too long for the context.")

    def held_out(self) -> dict[str, MediaScorer]:
        """Return a fixed few examples of each source that holds some out."""
        found = {name: MediaScorer(clips, self.usable, _SCORED_IN_TRAINING) for name, clips in self.clips.items()}
        return {name: each for name, each in found.items() if each.split == "validation" and each.examples}

    def publish(self) -> None:
        """Put the codecs beside the model."""
        for modality, folder in self.codecs.items():
            link(codec_file(folder, modality), codec_file(self.context.out, modality))

    def facts(self) -> dict[str, object]:
        """Return the facts about media for the stage's manifest."""
        overlong = {name: source.overlong for name, source in self.sources.items() if source.overlong}
        return {"added_adapters": self.added, "overlong": overlong}
