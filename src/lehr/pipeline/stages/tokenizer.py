"""Train or fetch a tokenizer."""

from typing import Any

from lehr.data.io.files import local_path
from lehr.data.tokenizer import ready_made
from lehr.data.tokenizer.tokenizer import Tokenizer, save_bytes_tokenizer, train_bpe
from lehr.errors import LehrError
from lehr.params.data import TokenizerSettings
from lehr.pipeline.context import Context


def run(context: Context) -> dict[str, Any]:
    """Write tokenizer.json and its config."""
    settings = TokenizerSettings.model_validate(context.settings)
    key = f"tokenizers.{context.spec.name}"
    try:
        if settings.origin is not None:
            commit = context.spec.files[f"{key}.from"].get("revision")  # Only a tokenizer from the Hub has one.
            _fetch(context, settings.origin, settings.eos_token, commit)
        elif settings.kind == "bytes":
            save_bytes_tokenizer(context.out, settings.specials())
        else:
            _train(context, settings)
    except LehrError as error:
        raise LehrError(f"{key}: {error}") from None
    size = Tokenizer(context.out).size
    if settings.train_on and size < settings.asked_size():
        notice = f"{key}: the text has enough pairs for {size:,} entries, not {settings.asked_size():,}."
        return {"vocab_size": size, "message": f"{notice} Models get the smaller vocabulary."}
    return {"vocab_size": size}


def _fetch(context: Context, origin: str, eos_token: str | None, commit: str | None) -> None:
    if commit:
        files = ready_made.hub_files(ready_made.hub_path(origin), commit)
    else:
        files = ready_made.local_files(local_path(origin, context.project.home))
    ready_made.install(files, eos_token, context.out)


def _train(context: Context, settings: TokenizerSettings) -> None:
    from lehr.data.tokenizer.sample import sample

    folders = {name: context.gated[name].folder for name in settings.train_on}
    weights = settings.train_on if isinstance(settings.train_on, dict) else None
    texts = sample(folders, weights, settings.sample_bytes)
    train_bpe(texts, settings.asked_size(), context.out, settings.specials())
