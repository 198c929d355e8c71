"""The files of pretrained models and ready-made tokenizers, on the Hub or in a folder, and what they tell."""

import math
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lehr.data.io.network import Outage, Refusal, hub_token, translated
from lehr.data.io.remote import HubPath
from lehr.data.tokens.tokenizer import TOKENIZER_FILES, Tokenizer
from lehr.disk import read_json, write_json
from lehr.errors import LehrError, MissingFiles

TRUST = "LEHR_TRUST_REMOTE_CODE"
"""Set to 1, it lets a model's own code run. A setting stored beside the model would let the model vouch for itself."""

SUBFOLDER = "processor"
"""Has the files that tell transformers how a model such as Gemma 3 reads images or sound. Only exports need them, so
they travel from a download through its fine-tunes in a subfolder, on which no later stage is fingerprinted."""

# chat_template.json is left out, as a processor would prefer it to the template that a fine-tune was trained with.
NAMES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_HOW_TO_CONVERT = "`AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)` writes one from older formats."
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
_UNSTATED_CONTEXT = 8192  # For models without positions, such as Mamba.
INDEX = "model.safetensors.index.json"
OWN_4_BITS = "lehr"
"""The `quant_method` of a model that lehr has tuned in 4 bits. Its layers also hold their adapters."""


def context_of(config: dict[str, Any]) -> int:
    """Return the context length of a transformers model. Architectures give it under different keys."""
    text_config = _text_config(config)
    for key in _CONTEXT_KEYS:
        length = text_config.get(key) or 0
        if length > 0:
            return length
    return _UNSTATED_CONTEXT


def width_of(config: dict[str, Any]) -> int:
    """Return the width of one of lehr's models or of transformers', or 0 if its config has none under a usual key."""
    sizes = config["model"] if config.get("model_type") == "lehr" else _text_config(config)
    return next((sizes[key] for key in ("hidden_size", "n_embd", "d_model", "width") if sizes.get(key)), 0)


def overflows_fp16(config: dict[str, Any]) -> bool:
    """Tell whether a model's activations are known to pass fp16's largest number, as Gemma's do from the second on."""
    return bool(re.match(r"gemma\d", config.get("model_type", "")))


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model nests the config of its language model."""
    return config.get("text_config") or config


def needs_own_code(config: dict[str, Any]) -> bool:
    """Tell whether a config points to Python files beside it."""
    return "auto_map" in config


def is_four_bit(config: dict[str, Any]) -> bool:
    """Tell whether a model is stored in 4 bits, by bitsandbytes or by lehr."""
    quantisation = config.get("quantization_config") or {}
    return quantisation.get("quant_method") == OWN_4_BITS or bool(quantisation.get("load_in_4bit"))


def describe(name: str, config: Any, present: Collection[str]) -> dict[str, Any]:
    """Return what planning needs to know of a model, and under `names` which of the `present` files make it up."""
    _check_supported(name, config)
    files = ["config.json", *_weight_files(name, present), *_tokenizer_files(name, present)]
    if "generation_config.json" in present:
        files.append("generation_config.json")
    if needs_own_code(config):
        files += [file for file in present if re.fullmatch(r"\w+\.py", file)]

    facts = {
        "model_type": config["model_type"],
        "names": sorted(files),
        "vocab_size": _text_config(config).get("vocab_size"),
    }
    if config["model_type"] == "lehr":
        return facts | {"shape": config["model"], "senses": config.get("senses")}
    if is_four_bit(config):
        facts["four_bit"] = True
    return facts | {"context": context_of(config)}


def _check_supported(name: str, config: Any) -> None:
    if not isinstance(config, dict) or "model_type" not in config:
        raise LehrError(f"the config.json of {name} names no model_type, so it is not a language model.")
    architectures = config.get("architectures") or ()
    is_masked = any(architecture.endswith("ForMaskedLM") for architecture in architectures)
    if config.get("is_encoder_decoder") or is_masked:
        raise LehrError(f"{name} is a {config['model_type']} model, and lehr takes only causal language models.")
    if config.get("quantization_config") and not is_four_bit(config):
        method = config["quantization_config"].get("quant_method", "an unnamed method")
        raise LehrError(
            f"{name} is quantised by {method}, and of such models lehr reads only bitsandbytes' in 4 bits (bnb-4bit). "
            "Name the model that it was made from. To tune that in 4 bits, set `quantize: nf4`."
        )


def _weight_files(name: str, present: Collection[str]) -> list[str]:
    if "model.safetensors" in present:
        return ["model.safetensors"]
    if INDEX in present:
        shards = [file for file in present if re.fullmatch(r"model[^/]*-of-\d+\.safetensors", file)]
        return [INDEX, *shards]
    raise LehrError(f"{name} has no model.safetensors. lehr reads no other weights, as a pickle can run code.")


def _tokenizer_files(name: str, present: Collection[str]) -> list[str]:
    files = [file for file in TOKENIZER_FILES if file in present]
    if not {"tokenizer.json", "tokenizer.model", "vocab.json"} & set(files):
        raise LehrError(f"{name} has no tokenizer. Save one beside the weights.")
    return files


def describe_folder(folder: Path) -> dict[str, Any]:
    """Describe the model in a folder, as `describe` does."""
    present = [file.name for file in folder.iterdir()]
    _require_config(str(folder), present)
    return describe(str(folder), read_json(folder / "config.json"), present)


def count_parameters(folder: Path, names: Collection[str]) -> int | None:
    """Count the parameters in a folder's weights from the files' headers. Absent or damaged files give None."""
    from safetensors import SafetensorError, safe_open

    count = 0
    try:
        for name in names:
            if name.endswith(".safetensors"):
                with safe_open(folder / name, "numpy") as file:
                    count += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    except (OSError, SafetensorError):  # The stage that loads them says what is wrong.
        return None
    return count


def describe_hub(repository: str, revision: str | None) -> dict[str, Any]:
    """Describe the model in a Hub repository, and add the commit that the revision stands for now."""
    from huggingface_hub import HfApi, hf_hub_download

    with _hub_errors(repository, revision):
        info = HfApi().model_info(repository, revision=revision, timeout=30)
        present = [file.rfilename for file in info.siblings or ()]
        _require_config(repository, present)
        config = read_json(Path(hf_hub_download(repository, "config.json", revision=info.sha)))
    facts = describe(repository, config, present)
    facts["revision"] = info.sha
    facts["parameters"] = info.safetensors.total if info.safetensors else None
    facts["license"] = info.card_data.get("license") if info.card_data else None
    return facts


def hub_file(repository: str, revision: str, name: str) -> Path:
    """Download a file of a Hub repository into the Hub's cache, and return its path there. This may raise Outage."""
    from huggingface_hub import hf_hub_download

    with _hub_errors(repository, revision):
        return Path(hf_hub_download(repository, name, revision=revision))


def download(repository: str, revision: str, name: str) -> Path:
    """Return `hub_file`, for a stage, which cannot go on during an outage."""
    try:
        return hub_file(repository, revision, name)
    except Outage as error:
        raise LehrError(f"could not download {name} of {repository}: {error} Run the same command again.") from None


def _require_config(name: str, present: Collection[str]) -> None:
    if "config.json" in present:
        return
    message = f"{name} has no config.json."
    if "adapter_config.json" in present:
        message += " It holds an adapter: name its base model, or a merged export."
    raise LehrError(message)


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
    with _hub_errors(repository, revision):
        snapshot = snapshot_download(repository, revision=revision, allow_patterns=list(NAMES))
    copy_processor(Path(snapshot), model_folder / SUBFOLDER)


@contextmanager
def _hub_errors(repository: str, revision: str | None) -> Iterator[None]:
    """Translate the errors of requests about a model, whose name may also be a mistyped folder."""
    name = f"{repository}@{revision}" if revision else repository
    try:
        with translated(name, unknown=Outage):
            hub_token()
            yield
    except Refusal:
        message = "is neither a folder nor a Hub model that can be read from here. A private one needs HF_TOKEN."
        raise LehrError(f"'{repository}' {message}") from None


def tokenizer_on_hub(origin: str) -> HubPath:
    """Parse OWNER/NAME@REVISION/SUBFOLDER, of which the last two parts may be left out."""
    folder = origin.removeprefix("hf://").removesuffix("/tokenizer.json").rstrip("/")
    return HubPath.parse(f"hf://{folder}")


def hub_tokenizer(place: HubPath, commit: str) -> dict[str, Path]:
    """Download a Hub tokenizer into the Hub's cache, and return its files by their names."""
    from huggingface_hub import HfApi, hf_hub_download

    paths = {name: f"{place.inside}/{name}".lstrip("/") for name in TOKENIZER_FILES}
    with translated(place.at(commit)):
        info: Any = HfApi().repo_info(place.repository, repo_type=place.kind, revision=commit)
        present = {file.rfilename for file in info.siblings or ()}
        if paths["tokenizer.json"] not in present:
            raise LehrError(f"{place.repository} has no {paths['tokenizer.json']}. {_HOW_TO_CONVERT}")
        fetch = partial(hf_hub_download, place.repository, repo_type=place.kind, revision=commit)
        return {name: Path(fetch(path)) for name, path in paths.items() if path in present}


def local_tokenizer(path: Path) -> dict[str, Path]:
    """Return a local tokenizer's files by their names. A file that is not named tokenizer.json stands alone."""
    if path.is_file() and path.name != "tokenizer.json":
        return {"tokenizer.json": path}
    if not path.exists():
        raise MissingFiles(f"{path} does not exist.")
    folder = path.parent if path.is_file() else path
    if not (folder / "tokenizer.json").is_file():
        raise MissingFiles(f"{folder} has no tokenizer.json. {_HOW_TO_CONVERT}")
    return {name: folder / name for name in TOKENIZER_FILES if (folder / name).is_file()}


def install_tokenizer(files: Mapping[str, Path], eos_token: str | None, folder: Path) -> Tokenizer:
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


def vocab_size_of(files: Mapping[str, Path], eos_token: str | None) -> int:
    """Return a tokenizer's vocabulary size, which also shows that it loads."""
    with tempfile.TemporaryDirectory() as folder:
        return install_tokenizer(files, eos_token, Path(folder)).size
