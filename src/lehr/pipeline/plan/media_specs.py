"""The stages that prepare images, audio and video."""

from dataclasses import replace
from importlib.util import find_spec

from lehr.errors import missing_extra
from lehr.model.profiles import profile_of
from lehr.params.data import Source, media_settings
from lehr.params.modalities import MODALITIES, Modalities
from lehr.params.training import Training
from lehr.pipeline.plan.draft import ModelInfo, Plan, problem, require
from lehr.pipeline.spec import Need, Spec

_CODECS = ("audio", "video")


def is_media(plan: Plan, source: str) -> bool:
    """Whether a source holds images, audio or video."""
    return plan.params.sources[source].kind in MODALITIES


def add_source(plan: Plan, name: str, source: Source) -> None:
    """Add the stage that decodes a source of media and splits it into a training set and a validation set."""
    if not (find_spec("PIL") and find_spec("av")):
        raise problem(f"sources.{name}.kind", str(missing_extra("media", f"`kind: {source.kind}`")))
    paths = {f"sources.{name}.path": source.path}
    if isinstance(source.validation, str):
        paths[f"sources.{name}.validation"] = source.validation
    files = {key: plan.lock.pin(key, path) for key, path in paths.items()}
    settings = media_settings(source, getattr(plan.params.media, source.kind))
    size = {"bytes": files[f"sources.{name}.path"]["bytes"]}
    plan.add(Spec.new(f"sources/{name}", "media", settings, files=files, rule="source", estimate=size))


def mixture_needs(plan: Plan, tokenizer: str, origin: Need, source: str) -> dict[str, Need]:
    """Add the stages that training on a source of media needs: its captions as tokens, and any codec.

    `origin` is the need for the tokenizer. Returns the needs for those stages and for the source itself, by role.
    """
    kind = plan.params.sources[source].kind
    clips = Need(f"sources/{source}")
    caption_needs = {"tokenizer": origin, "source": clips}
    captions = plan.add(Spec.new(f"shards/{tokenizer}/{source}", "captions", needs=caption_needs, rule="shards"))
    needs = {f"clips:{source}": clips, f"captions:{source}": captions}
    if kind == "video" or (kind == "audio" and "speak" in plan.params.media.audio.objectives):
        needs[f"codec:{kind}"] = _add_codec(plan, kind)
    return needs


def add_unused_codecs(plan: Plan) -> None:
    """Add the codecs that no mixture asked for, since dvc.yaml has a stage for each. They do no work."""
    for modality in _CODECS:
        if f"codecs/{modality}" not in plan.specs:
            plan.add(Spec.new(f"codecs/{modality}", "codec", {"unused": True}))


def with_modalities(plan: Plan, key: str, entry: Training, info: ModelInfo) -> ModelInfo:
    """Return a model's description with its media adapters: its parent's, and those that its mixture calls for."""
    kinds = {plan.params.sources[name].kind for name in entry.mixture if is_media(plan, name)}
    if not kinds:
        return info
    if info.shape is None:
        raise problem(f"{key}.mixture", "images, audio and video need one of lehr's own models, not a downloaded one.")
    media = plan.params.media
    for kind, positions in (("image", media.image.positions), ("video", media.video.frames)):
        if kind in kinds and positions + 3 > info.context:
            message = f"each {kind} takes {positions} positions, which leaves a context of {info.context} no room"
            raise problem(f"{key}.mixture", f"{message} for text. Raise the context, or shrink media.{kind}.")
    before = info.modalities or Modalities()
    after = before.model_copy(update={kind: getattr(media, kind) for kind in kinds})
    if info.profile is None or info.parameters is None:
        return replace(info, modalities=after)
    profile = profile_of(info.shape, info.profile.vocab_size, after)
    added = profile.parameters - info.profile.parameters
    return replace(info, modalities=after, profile=profile, parameters=info.parameters + added)


def _add_codec(plan: Plan, modality: str) -> Need:
    block = getattr(plan.params.media, modality)
    sources = [name for name, source in plan.params.sources.items() if source.kind == modality]
    for name in block.fit_on:
        require(f"media.{modality}.fit_on", name, f"{modality} source", sources)
    if modality == "audio":
        settings = {"codes": block.codes}
    else:
        settings = {"latent": block.latent, "encoder": block.encoder}
    needs = {name: Need(f"sources/{name}") for name in sorted(block.fit_on or sources)}
    return plan.add(Spec.new(f"codecs/{modality}", "codec", settings, needs))
