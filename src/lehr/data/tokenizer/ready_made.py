"""Ready-made tokenizers: on the Hub, in a folder, or as one tokenizer.json."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lehr.data.io.network import translated
from lehr.data.io.remote import HubPath
from lehr.data.tokenizer.tokenizer import TOKENIZER_FILES, Tokenizer
from lehr.disk import read_json, write_json
from lehr.errors import LehrError, MissingFiles

_HOW_TO_CONVERT = "`AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)` writes one from older formats."


def hub_path(origin: str) -> HubPath:
    """Parse OWNER/NAME@REVISION/SUBFOLDER, of which the last two parts may be left out."""
    folder = origin.removeprefix("hf://").removesuffix("/tokenizer.json").rstrip("/")
    return HubPath.parse(f"hf://{folder}")


def hub_files(place: HubPath, commit: str) -> dict[str, Path]:
    """Download a Hub tokenizer into the Hub's cache, and return its files by their names."""
    from huggingface_hub import HfApi, hf_hub_download

    paths = {name: f"{place.inside}/{name}".lstrip("/") for name in TOKENIZER_FILES}
    with translated(place.at(commit)):
        info: Any = HfApi().repo_info(place.repository, repo_type=place.kind, revision=commit)
        present = {file.rfilename for file in info.siblings or ()}
        if paths["tokenizer.json"] not in present:
            raise LehrError(f"{place.repository} has no {paths['tokenizer.json']}. {_HOW_TO_CONVERT}")
        files = {}
        for name, path in paths.items():
            if path in present:
                files[name] = Path(hf_hub_download(place.repository, path, repo_type=place.kind, revision=commit))
        return files


def local_files(path: Path) -> dict[str, Path]:
    """Return a local tokenizer's files by their names. A file that is not named tokenizer.json stands alone."""
    if path.is_file() and path.name != "tokenizer.json":
        return {"tokenizer.json": path}
    if not path.exists():
        raise MissingFiles(f"{path} does not exist.")
    folder = path.parent if path.is_file() else path
    if not (folder / "tokenizer.json").is_file():
        raise MissingFiles(f"{folder} has no tokenizer.json. {_HOW_TO_CONVERT}")
    return {name: folder / name for name in TOKENIZER_FILES if (folder / name).is_file()}


def install(files: Mapping[str, Path], eos_token: str | None, folder: Path) -> Tokenizer:
    """Copy a tokenizer into a folder, and load it. A link would let DVC make the user's own files read-only."""
    for name, path in files.items():
        shutil.copyfile(path, folder / name)
    if eos_token is not None:
        config = read_json(files["tokenizer_config.json"]) if "tokenizer_config.json" in files else {}
        write_json(folder / "tokenizer_config.json", config | {"eos_token": eos_token})
    try:
        return Tokenizer(folder)
    except LehrError as error:
        # The message should name the files that the user knows, not the copies.
        original_folder = files["tokenizer.json"].parent
        raise LehrError(str(error).replace(str(folder), str(original_folder))) from None


def vocab_size(files: Mapping[str, Path], eos_token: str | None) -> int:
    """Return a tokenizer's vocabulary size, which also shows that it loads."""
    with tempfile.TemporaryDirectory() as folder:
        return install(files, eos_token, Path(folder)).size
