"""Train on a mixture: a run from scratch, a cooldown or a phase."""

import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from lehr.console import warn
from lehr.data.tokenizer.spare_tokens import require_embeddings, text_can_exceed
from lehr.data.tokenizer.text_tokenizer import Tokenizer, copy_tokenizer
from lehr.data.tokens.counts import count_tokens
from lehr.data.tokens.shard_files import Shard
from lehr.data.tokens.stream import Mixture, Windows
from lehr.errors import LehrError, nearest
from lehr.evaluate.text import first_texts, score_text
from lehr.model.language_model import LanguageModel
from lehr.model.load_model import load_model
from lehr.model.transformer import Transformer
from lehr.params.training import TrainingConfig
from lehr.pipeline.context import Context
from lehr.pipeline.repeats import repeat_warnings
from lehr.pipeline.stages.shared import from_the_text
from lehr.pipeline.stages.shared.inputs import training_windows, validation_texts
from lehr.pipeline.stages.shared.media_training import MediaTraining
from lehr.pipeline.stages.shared.train_stage import note_training, train_stage, training_path
from lehr.train.checkpoint.on_disk import Checkpoint
from lehr.train.job import Job
from lehr.train.loaders import sampled_feed
from lehr.train.loaders.feed import Feed, MixtureFeed, ShortFirstFeed
from lehr.train.loaders.media_feed import MediaFeed
from lehr.train.objective import objective_of


def run(context: Context) -> dict[str, Any]:
    """Write the model, its tokenizer, its log and the checkpoints that it keeps."""
    config = TrainingConfig.model_validate(context.settings)
    if "base" in context.spec.needs:  # A phase, or a cooldown of one, starts from another model's folder.
        _require_same_tokenizer(context)
        origin = context.need("base").folder
    else:
        origin = context.gated["tokenizer"].folder
    tokenizer = Tokenizer(origin)
    torch.manual_seed(config.seed)
    model = Transformer(config.model, tokenizer.size) if config.model else load_model(origin)
    model.extend_context(config.context)  # A phase may train on longer sequences than its parent did.
    if text_can_exceed(tokenizer, model.vocab_size):
        require_embeddings(tokenizer, model.vocab_size, _local_tokens(context, config))
    media = None
    if config.senses:
        media = MediaTraining(context, config, model, tokenizer)
        model = media.model
    _freeze(model, config, context.spec.name)
    windows = training_windows(context, config)
    available = from_the_text.text_tokens(windows)
    parameters = model.sizes()["parameters"]
    regularisation = partial(from_the_text.regularisation, config, parameters, available)
    config = config.settled(parameters, available, config.curve.steps)
    _warn_of_repeats(context, config)
    counting_started = time.perf_counter()
    if config.counted_start and not config.branch:  # A cooldown's weights come from its trunk.
        from_the_text.start_from_counts(model, config, windows, context.ranks)
    feed = _feed(context.spec.name, config, windows, media, model.vocab_size)
    counting_seconds = time.perf_counter() - counting_started
    job = Job(
        name=context.spec.name,
        model=model,
        feed=feed,
        optimizer=from_the_text.optimizer_settings(config),
        curve=config.curve,
        identity=training_path(context).identity(),
        seed=config.seed,
        marks=config.marks,
        guards=config.guards,
        validate=_validator(context, config, tokenizer, media),
        validation_size=config.eval_tokens,
        branch=_trunk_checkpoint(context) if config.branch else None,
        keep_optimizer=config.keep_optimizer,
        objective=objective_of(config.objective),
        average_weights=config.average_weights,
        regularisation=regularisation,
        keeps_best=config.keep == "best",
    )
    note_training(context, job, origin)
    facts = train_stage(context, job)
    if config.counted_start or config.sampled_softmax:  # Counting is a part of what training takes.
        facts["counting_seconds"] = round(counting_seconds, 3)
        facts["train_seconds"] = round(facts["train_seconds"] + counting_seconds, 3)
    if config.recipe:
        facts["recipe"] = config.recipe_values()
    if context.ranks.leader and facts["status"] == "done":
        model.save(context.out)
        copy_tokenizer(origin, context.out)
        if media:
            media.publish()
    media_facts = media.facts() if media else {}
    return facts | model.sizes() | media_facts


def _trunk_checkpoint(context: Context) -> Checkpoint:
    """Find the checkpoint that a cooldown starts from. Its name ends in a hash, so the spec has only a pattern."""
    pattern = context.spec.needs["model"].folder
    return Checkpoint(next(context.need("model").folder.glob(pattern)))


def _local_tokens(context: Context, config: TrainingConfig) -> Iterator[np.ndarray]:
    """Yield the tokens of each of the mixture's shards that is on this disk."""
    for windows in training_windows(context, config).values():
        for shard in windows.shards:
            if isinstance(shard, Shard):
                yield shard.read(0, len(shard))


def _feed(
    name: str, config: TrainingConfig, windows: dict[str, Windows], media: MediaTraining | None, vocab_size: int
) -> Feed:
    mixture = Mixture(config.mixture, config.data_seed)
    if media:
        return MediaFeed(windows | media.sources, mixture, config.sequences, config.context, media.usable)
    feed = MixtureFeed(windows, mixture, config.sequences, config.context)
    if config.short_context:
        feed = ShortFirstFeed(feed, *config.short_context)
    if config.sampled_softmax is None:
        return feed
    counts = count_tokens(windows, mixture, vocab_size, sampled_feed.COUNTED_TOKENS)
    sampled = sampled_feed.SampledFeed(feed, config.sampled_softmax, counts, config.curve, config.data_seed)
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


def _require_same_tokenizer(context: Context) -> None:
    """Stop a phase whose shards are of another tokenizer than its model, as a second command at once could leave it."""
    of_model = context.need("base").manifest["files"].get("tokenizer.json")
    of_shards = context.gated["tokenizer"].manifest["files"].get("tokenizer.json")
    if of_model != of_shards:
        raise LehrError(f"{context.spec.id}: its tokenizer has been replaced meanwhile. Run the pipeline again.")


def _freeze(model: LanguageModel, config: TrainingConfig, name: str) -> None:
    parameters = model.trainable_parts()
    for part in config.freeze:
        # The dots keep `blocks.1` from matching `blocks.10`.
        inside = [parameter for key, parameter in parameters.items() if f"{key}.".startswith(f"{part}.")]
        if not inside:
            parts = _part_names(parameters)
            raise LehrError(
                f"params.yaml: phases.{name}.freeze: the model has no part '{part}'. {nearest(part, parts)}"
            )
        for parameter in inside:
            parameter.requires_grad_(False)


def _part_names(parameter_names: Collection[str]) -> list[str]:
    """Return the names to suggest for `freeze`: the outermost parts, and then those one level inside them."""
    names = []
    for depth in (1, 2):
        names += [".".join(name.split(".")[:depth]) for name in parameter_names]
    return list(dict.fromkeys(names))


def _validator(
    context: Context, config: TrainingConfig, tokenizer: Tokenizer, media: MediaTraining | None
) -> Callable[..., dict[str, float]] | None:
    """Return the function that scores the model while it trains, on the same validation data each time."""
    if not (config.marks.evals or config.marks.snapshots):
        return None
    media_sources = media.sources if media else {}
    fixed_texts = {}
    for name in config.mixture:
        if name not in media_sources:
            fixed_texts[name] = first_texts(validation_texts(context, name), tokenizer, config.eval_tokens)
    media_scorers = media.scorers() if media else {}

    def validate(model: LanguageModel) -> dict[str, float]:
        scores = {}
        for name, texts in fixed_texts.items():
            if texts:
                scores[name] = score_text(model, tokenizer, texts, context.ranks)["bpb"]
        for name, score in media_scorers.items():
            scores[name] = score()
        return scores

    return validate
