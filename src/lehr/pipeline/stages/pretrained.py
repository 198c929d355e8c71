"""Bring in a model from the Hub or a folder."""

import shutil
from pathlib import Path
from typing import Any

from lehr.data.model_files import SUBFOLDER, copy_processor, download, download_processor
from lehr.data.tokens.tokenizer import Tokenizer, require_fit
from lehr.errors import LehrError
from lehr.model.load_model import load_model
from lehr.pipeline.context import Context


def run(context: Context) -> dict[str, Any]:
    """Write the model's files as they are, and check that they load."""
    ((key, pin),) = context.spec.files.items()
    origin, revision = context.settings["from"], pin.get("revision")
    try:
        local_folder = context.project.home / Path(origin).expanduser()
        for name in pin["names"]:
            original = download(origin, revision, name) if revision else local_folder / name
            # A copy and not a link: the original's owner may write into it, and DVC makes its outputs read-only.
            shutil.copyfile(original, context.out / name)
        if revision:
            download_processor(origin, revision, context.out)
        else:
            copy_processor(local_folder, context.out / SUBFOLDER)
        model = load_model(context.out, dtype=None)  # In their own type, the weights stay in their file.
        if not (context.out / "tokenizer.json").exists():
            _convert_tokenizer(context.out)
        require_fit(Tokenizer(context.out), model.vocab_size)
    except LehrError as error:
        message = str(error).replace(str(context.out), origin)  # The user knows the original, and not the store's copy.
        raise LehrError(f"params.yaml: {key}: {message}") from None
    return model.sizes() | {"origin": origin, "revision": revision, "license": pin.get("license")}


def _convert_tokenizer(folder: Path) -> None:
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    except (OSError, ValueError, ImportError, AttributeError) as error:
        raise LehrError(f"{folder} has no tokenizer.json, and its tokenizer does not convert to one: {error}") from None
