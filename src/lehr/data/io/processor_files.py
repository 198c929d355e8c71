"""The files that tell transformers how a model such as Gemma 3 reads images or sound.

lehr does not use them, but an export needs them to load in other tools. They travel from a downloaded model through its
fine-tunes in the subfolder `processor/`. There they are no part of what later stages are fingerprinted on.
"""

import shutil
from pathlib import Path

from lehr.data.io.hub import hub_token
from lehr.data.io.network_errors import Outage, translated
from lehr.disk import read_json

SUBFOLDER = "processor"
# chat_template.json is left out, as a processor would prefer it to the template that a fine-tune was taught.
NAMES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def copy_processor(source: Path, target: Path) -> None:
    """Copy the processor files that lie directly in one folder, if it has any, into another."""
    for name in NAMES:
        if (source / name).is_file():
            target.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)


def download_processor(repository: str, revision: str, model_folder: Path) -> None:
    """Add a Hub model's processor files to its folder. Its exports need them."""
    from huggingface_hub import snapshot_download

    if not {"vision_config", "audio_config"} & read_json(model_folder / "config.json").keys():
        return
    with translated(repository, unknown=Outage):
        hub_token()
        snapshot = snapshot_download(repository, revision=revision, allow_patterns=list(NAMES))
    copy_processor(Path(snapshot), model_folder / SUBFOLDER)
