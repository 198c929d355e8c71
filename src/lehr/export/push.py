"""Uploading an export to the Hugging Face Hub."""

import re
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from lehr.data.io.network import ACCESS_DENIED, Outage, Refusal, hub_token, retrying, translated
from lehr.disk import files_under
from lehr.errors import LehrError, nearest


def repository_files(export: Path) -> dict[str, Path]:
    """Return an export's files by their paths in a repository. The model, or else the adapter, goes at the top."""
    top = "hf/" if (export / "hf").is_dir() else "adapter/"
    names = [name for name in files_under(export) if name != "manifest.json"]
    # The top folder's files come last, so that its README.md replaces the one for the GGUF file.
    names.sort(key=lambda name: name.startswith(top))
    return {name.removeprefix(top): export / name for name in names}


def push_export(export: Path, repository: str, private: bool = True) -> str:
    """Upload an export in one commit, and return the repository's address. An existing one keeps its visibility."""
    if not (export / "manifest.json").is_file():
        built = sorted(file.parent.name for file in export.parent.glob("*/manifest.json"))
        raise LehrError(f"there is no built export '{export.name}'. {nearest(export.name, built)}")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise LehrError(f"'{repository}' is not a repository's name. Write OWNER/NAME.")
    if not hub_token():
        raise LehrError("pushing needs a token that may write. Set HF_TOKEN, or run `hf auth login`.")
    api = HfApi()

    @translated(repository, unknown=Outage)
    def upload() -> str:
        address = api.create_repo(repository, private=private, exist_ok=True)
        files = [CommitOperationAdd(name, str(file)) for name, file in repository_files(export).items()]
        api.create_commit(repository, files, commit_message=f"Upload {export.name} from lehr")
        return str(address)

    try:
        return retrying()(upload)
    except LehrError as error:
        cause = str(error)
        if isinstance(error, Refusal) and error.status in ACCESS_DENIED:
            cause = f"the Hub refused the token. It must be allowed to write to {repository}."
        raise LehrError(f"could not push to {repository}: {cause}") from None
