"""The stages that download and fine-tune models."""

import math
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lehr.data.io.files import is_remote, list_files
from lehr.data.model_files import count_parameters, describe_folder, describe_hub, hub_file
from lehr.data.tokens.tokenizer import vocabulary_digest
from lehr.disk import digest, read_json
from lehr.errors import LehrError, MissingFiles, about, missing_extra
from lehr.model.profiles import profile_of, profile_of_download
from lehr.params.methods import OTHER_TOKENIZER, FineTune, method_of
from lehr.params.modalities import Modalities
from lehr.params.model import Shape
from lehr.params.synthetic import synthetic_name
from lehr.params.training import Pretrained
from lehr.pipeline.plan import synthetic_specs, workloads
from lehr.pipeline.plan.draft import ModelInfo, Plan, problem
from lehr.pipeline.plan.training_specs import as_tuned, require_four_bit_extra, usable_runtime
from lehr.pipeline.spec import Need, Spec
from lehr.pipeline.store.hashes import remembered

_CHECKED_RECORDS = 1000
_CHECKED_WORDS = 1_000_000
_FEWEST_TOKENS_A_WORD = 0.9  # Few tokenizers ever join two words.
_UNPINNED_CONTEXT = 1 << 20  # While the Hub cannot be reached, no check may fail on a guess.


def add_pretrained(plan: Plan, name: str, entry: Pretrained) -> ModelInfo:
    """Add the stage that brings in a model from the Hub or a folder."""
    key, origin, lock = f"pretrained.{name}.from", entry.origin, plan.lock
    folder = lock.project.home / Path(origin).expanduser()
    # `owner/name` may be a folder or a Hub name. What was once pinned as a folder stays one while it is absent.
    if folder.exists() or origin.startswith((".", "/", "~")) or f"model:{origin}" in lock.old:
        pin = _pin_folder(plan, key, entry, folder)
        config_file, counted = folder / "config.json", count_parameters(folder, pin["names"])
    else:
        origin, _, revision = origin.partition("@")
        revision = entry.revision or revision or "main"
        pin = lock.remote(key, f"hf://models/{origin}@{revision}", lambda: describe_hub(origin, revision)) or {}
        config_file, counted = _cached_config(origin, pin), pin.get("parameters")
    tokenizer, vocab_size = f"{name}.model", pin.get("vocab_size") or 0
    if "shape" in pin:  # One of lehr's own models.
        shape = Shape.model_validate(pin["shape"])
        modalities = Modalities.model_validate(pin["senses"]) if pin.get("senses") else None
        profile, of_text = profile_of(shape, vocab_size, modalities), profile_of(shape, vocab_size)
        info = ModelInfo(tokenizer, shape.context, shape, profile, of_text.parameters, modalities=modalities)
    elif find_spec("transformers") is None:
        raise problem(key, str(missing_extra("hf", "A model from the Hub or from transformers")))
    else:
        info = ModelInfo(
            tokenizer,
            pin.get("context", _UNPINNED_CONTEXT),
            profile=profile_of_download(config_file, counted, vocab_size),
            parameters=pin.get("parameters"),
            four_bit=pin.get("four_bit", False),
        )
    if info.four_bit:
        require_four_bit_extra(key)
    plan.vocab_sizes[tokenizer] = vocab_size or None
    workload = workloads.of(info, "load")
    plan.add(Spec.new(f"models/{name}", "pretrained", {"from": origin}, files={key: pin}, workload=workload))
    return info


def _cached_config(repository: str, pin: dict[str, Any]) -> Path:
    """Find a Hub model's config.json where pinning or downloading it left it. A pinned plan asks no server."""
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshots = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    return snapshots / pin.get("revision", "") / "config.json"


def _pin_folder(plan: Plan, key: str, entry: Pretrained, folder: Path) -> dict[str, Any]:
    def measure() -> dict[str, Any]:
        if not folder.is_dir():
            raise MissingFiles(f"{entry.origin} is not a folder. Name the one that holds config.json and the weights.")
        try:
            facts = describe_folder(folder)
        except LehrError as error:
            if any(folder.glob("*.safetensors")):
                raise
            raise MissingFiles(str(error)) from None  # A clone may have the folder, and lack the weights.
        hash_cache = plan.lock.project.work / "cache" / f"model-{digest(entry.origin)}.json"
        with remembered(hash_cache) as sha256:
            file_hashes = {name: sha256(folder / name) for name in facts["names"]}
        return facts | {"digest": digest(file_hashes)}

    if entry.revision:
        raise problem(key, f"{entry.origin} is a folder, and only a Hub model has a revision.")
    return plan.lock.local(key, f"model:{entry.origin}", measure)


def add_fine_tune(plan: Plan, name: str, entry: FineTune) -> ModelInfo:
    """Add the stage of a fine-tune, whatever its method."""
    method = method_of(entry)
    key, parent = f"{method.name}.{name}", plan.models[entry.origin]
    for section in ("sources", "evals"):
        if method.score in getattr(plan.params, section):
            raise problem(f"{section}.{method.score}", f"{key} is scored under this name. Choose another.")
    if (entry.max_length or 0) > parent.max_context:
        raise problem(f"{key}.max_length", f"is above the context of {entry.origin}, {parent.max_context:,} tokens.")
    parent = as_tuned(key, entry, parent)
    if entry.keep == "best" and not (entry.validation and (entry.eval_every or entry.snapshot_every)):
        raise problem(f"{key}.keep", "`best` needs scores from during training. Set `eval_every` and `validation` too.")
    files = {}
    needs = {"model": Need(f"models/{entry.origin}")}
    needs |= {role: Need(f"models/{getattr(entry, role)}") for role in method.other_models}
    for role in method.other_models:
        _check_other_model(plan, f"{key}.{role}", entry, role)
    for setting, path in ((entry.pairs_key, entry.pairs), ("validation", entry.validation)):
        where = f"{key}.{setting}"
        if setting != "validation" and synthetic_name(path) is not None:
            needs |= synthetic_specs.need_of(plan, where, entry.pairs, for_scoring=False)
        elif isinstance(path, str):
            files[where] = plan.lock.pin(where, path)
            if not is_remote(path) and where not in plan.lock.absent:
                with about(f"params.yaml: {where}"):
                    _check_first_examples(plan, path, entry, entry.max_length or parent.max_context)
    settings = _with_template_text(entry, key, plan.lock.project.root).full()
    workload = workloads.of_training(plan, parent, entry)
    runtime = usable_runtime(plan, name, entry, parent, entry.moments)
    plan.add(Spec.new(f"models/{name}", method.name, settings, needs, files, runtime=runtime, workload=workload))
    return replace(parent, training=None)  # The parent's training settings and checkpoints are not the fine-tune's.


def _check_other_model(plan: Plan, key: str, entry: FineTune, role: str) -> None:
    """Refuse a teacher that cannot read the student's tokens. Where only the built files tell, the stage does."""
    own, other = plan.models[entry.origin], plan.models[getattr(entry, role)]
    if entry.quantize_of(role) and not other.shape:
        require_four_bit_extra(key)
    if own.tokenizer == other.tokenizer:
        return
    vocabularies = [_vocabulary(plan, key, info.tokenizer) for info in (own, other)]
    (own_kind, own_mark), (other_kind, other_mark) = vocabularies
    if own_kind == other_kind and own_mark and other_mark:
        differ = own_mark != other_mark
    else:  # A model may pad its vocabulary a little.
        own_size, other_size = plan.vocab_sizes[own.tokenizer], plan.vocab_sizes[other.tokenizer]
        differ = bool(own_size and other_size and not math.isclose(own_size, other_size, rel_tol=0.02))
    if differ:
        raise problem(key, OTHER_TOKENIZER)


def _vocabulary(plan: Plan, key: str, tokenizer: str) -> tuple[str, str | None]:
    """Return what tells a tokenizer from others of its kind: a download's entries, or how one is made here."""
    if tokenizer in plan.params.tokenizers:
        settings = plan.params.tokenizers[tokenizer]
        return "own", None if settings.origin else digest(settings.full())

    def describe(read: Callable[[str], Any]) -> dict[str, Any]:
        tokenizer_json = read("tokenizer.json")
        return {"digest": tokenizer_json and vocabulary_digest(tokenizer_json)}

    return "download", (about_download(plan, key, tokenizer, "vocabulary", describe) or {}).get("digest")


def about_download(
    plan: Plan, key: str, tokenizer: str, topic: str, find: Callable[[Callable[[str], Any]], dict[str, Any]]
) -> dict[str, Any] | None:
    """Return what `find` reads from the JSON files of the download that has a tokenizer, unless they are out of reach.

    For a Hub model the answer goes into sources.lock, so that later plans need no network.
    """
    download = plan.specs[f"models/{tokenizer.removesuffix('.model')}"]
    ((pin_key, pin),) = download.files.items()
    if "names" not in pin or pin_key in plan.lock.absent:
        return None
    origin, revision = download.settings["from"], pin.get("revision")
    folder = plan.lock.project.home / Path(origin).expanduser()

    def read(file: str) -> Any:
        return (
            read_json(hub_file(origin, revision, file) if revision else folder / file) if file in pin["names"] else None
        )

    if revision:
        return plan.lock.remote(key, f"{topic}:{origin}@{revision}", lambda: find(read))
    with about(f"params.yaml: {key}"):
        return find(read)


def _with_template_text(entry: FineTune, key: str, root: Path) -> FineTune:
    """Return the entry with the text of its `chat_template`, if that setting names a file."""
    if entry.chat_template is None or "{" in entry.chat_template:  # Every Jinja template has a brace.
        return entry
    try:
        return entry.model_copy(update={"chat_template": (root / entry.chat_template).read_text("utf-8-sig")})
    except (OSError, UnicodeError) as error:
        raise problem(f"{key}.chat_template", f"is neither a template nor a UTF-8 file: {error}") from None


def _check_first_examples(plan: Plan, path: str, entry: FineTune, max_length: int) -> None:
    """Read the first records, so that what would stop the fine-tune is reported before pretraining, and not after."""
    check = (method_of(entry).name, path, entry.reading_key(), max_length)
    if check in plan.checked:
        return
    plan.checked.add(check)
    limit = min(entry.limit or _CHECKED_RECORDS, _CHECKED_RECORDS)
    reader = method_of(entry).encoder_class().Reader(entry.model_copy(update={"limit": limit}))
    usable = words_read = 0
    for content, where in reader.contents(list_files(path, plan.lock.project.home)):
        words = max(len(" ".join(side.texts()).split()) for side in content.sides)
        if words * _FEWEST_TOKENS_A_WORD > max_length:
            reader.drop("overlong", f"{where}: it has {words:,} words, and the limit is {max_length:,} tokens.")
        else:
            usable += 1
        words_read += words
        if words_read > _CHECKED_WORDS:
            return
    read_all = reader.read < _CHECKED_RECORDS
    # If the records so far are all empty or rejected, the fields are right, and later ones may be usable.
    if not usable and (read_all or reader.dropped["malformed"]):
        causes = " ".join(reader.report()) or f"{path} has no records."
        raise LehrError(f"no example is left. {causes}")
    if read_all and path == entry.pairs:
        reader.require_most()
