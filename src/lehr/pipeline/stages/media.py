"""The three kinds of stage that prepare images, audio and video: `media`, `captions` and `codec`."""

from typing import Any

from lehr.errors import LehrError
from lehr.pipeline.context import Context


def run(context: Context) -> dict[str, Any]:
    """Do the work of the stage's kind."""
    if context.settings.get("unused"):  # DVC has a stage for each codec, even in a project of text.
        return {}
    return {"media": _decode, "captions": _tokenise_captions, "codec": _fit_codec}[context.spec.kind](context)


def _decode(context: Context) -> dict[str, Any]:
    """Write a source's matrices and captions, split, and name every file that was dropped."""
    from lehr.data.media.prepare import Preparation
    from lehr.params.data import Source
    from lehr.params.modalities import Media
    from lehr.pipeline.stages.shared.inputs import source_files

    source = Source.model_validate(context.settings["source"])
    media = Media.model_validate({source.kind: context.settings["media"]})
    preparation = Preparation(source, getattr(media, source.kind), context.out)
    facts = preparation.run(*source_files(context, source, preparation.dropped))
    if not facts["train"]["documents"]:
        dropped = "".join(f" Dropped, {reason}: {count}." for reason, count in facts["dropped"].items())
        raise LehrError(
            f"params.yaml: sources.{context.spec.name}.path: there is no captioned {source.kind} to train on.{dropped} "
            "Name a folder that holds the files and a metadata.jsonl or .csv, WebDataset .tar files, Parquet, or "
            "LibriSpeech's folders."
        )
    return facts


def _tokenise_captions(context: Context) -> dict[str, Any]:
    from lehr.data.media.clips import Clips
    from lehr.data.tokens.tokenizer import Tokenizer

    tokens = Clips(context.need("source").folder).write_ids(Tokenizer(context.need("tokenizer").folder), context.out)
    return {"tokens": tokens, "bytes": None, "dtype": "uint32"}


def _fit_codec(context: Context) -> dict[str, Any]:
    from lehr.data.media.clips import Clips
    from lehr.data.media.codecs import write_codec

    sources = [Clips(context.need(role).folder) for role in context.spec.needs]
    return write_codec(sources, context.spec.name, context.settings, context.out)
