"""How training and evaluation stages reach their data."""

from collections import Counter
from collections.abc import Iterator

from lehr.console import warn
from lehr.data.corpus.parts import documents
from lehr.data.io.files import File, is_remote, list_files, without
from lehr.data.io.formats import is_archive
from lehr.data.io.network import retrying
from lehr.data.pieces import Pieces
from lehr.data.tokens.shards import open_shards, read_listing
from lehr.data.tokens.stream import Windows
from lehr.disk import read_json
from lehr.errors import LehrError, about
from lehr.evaluate.items import EvalSet
from lehr.params.data import Source
from lehr.params.methods import FineTune
from lehr.params.results import Eval
from lehr.params.synthetic import PAIRS, TEST, synthetic_name
from lehr.params.training import TrainingConfig
from lehr.pipeline.context import Context
from lehr.pipeline.spec import Artefact, Spec, with_secrets
from lehr.pipeline.store.sources_lock import match_pin


def files(context: Context, key: str, path: str, dropped: Counter[str] | None = None) -> list[File]:
    """List the outside files that the stage's spec pins under `key`. It is an error if they have changed since.

    A `synthetic://` path gives that stage's test questions.
    """
    return _files(context, context.spec, key, path, TEST, dropped)


def _files(
    context: Context, spec: Spec, key: str, path: str, synthetic_file: str, dropped: Counter[str] | None = None
) -> list[File]:
    project, pin = context.project, spec.files.get(key, {})
    if name := synthetic_name(path):
        folder = context.need(f"synthetic:{name}/{synthetic_file}").folder
        return list_files(synthetic_file, folder)
    with about(f"params.yaml: {key}"):
        found = retrying()(list_files, path, project.home, pin.get("revision"), dropped)
    if pin.get("digest") and not match_pin(project, path, found, pin):
        cure = "Run `lehr repin` to take them as they are now." if is_remote(path) else "Run the pipeline again."
        raise LehrError(f"params.yaml: {key}: the files have changed since sources.lock recorded them. {cure}")
    return found


def example_files(context: Context, spec: Spec, settings: FineTune) -> tuple[list[File], list[File]]:
    """Return the files of any fine-tune's examples, and those that `validation` names."""
    key = f"{spec.kind}.{spec.name}"
    held_out = []
    if isinstance(settings.validation, str):
        held_out = _files(context, spec, f"{key}.validation", settings.validation, PAIRS)
    return _apart_from(_files(context, spec, f"{key}.{settings.pairs_key}", settings.pairs, PAIRS), held_out), held_out


def eval_set(context: Context, name: str, entry: Eval) -> EvalSet:
    """Return the data of an entry of `evals`."""
    return EvalSet(name, entry, lambda key: files(context, f"evals.{name}.{key}", entry.paths()[key]))


def _apart_from(listed: list[File], held_out: list[File]) -> list[File]:
    """Held-out files may lie in the folder that is trained on."""
    locations = {file.location for file in held_out}
    return [file for file in listed if file.location not in locations]


def source_files(context: Context, source: Source, dropped: Counter[str]) -> tuple[list[File], list[File]]:
    """Return the files of the stage's source, without those that it excludes, and the files that `validation` names."""
    key = f"sources.{context.spec.name}"
    validation_files = []
    if isinstance(source.validation, str):
        validation_files = files(context, f"{key}.validation", source.validation, dropped)
    listed = _apart_from(files(context, f"{key}.path", source.path, dropped), validation_files)
    kept = without(listed, source.exclude)
    if not kept:
        raise LehrError(f"params.yaml: {key}: `exclude` and `validation` leave none of its files to train on.")
    has_archives = source.kind == "text" and any(is_archive(file, source) for file in kept)  # Patterns reach inside.
    for pattern in source.exclude:
        if len(without(listed, [pattern])) == len(listed) and not has_archives:
            warn(f"params.yaml: {key}.exclude: '{pattern}' matches no file. Patterns are for the names below `path`.")
    dropped["excluded file"] += len(listed) - len(kept)
    return kept, validation_files


def pieces(context: Context) -> Pieces:
    """Return the cache in which a stage keeps its work on each file, so that a rerun does only the new files."""
    return Pieces(context.project.work / "pieces", [context.spec.revision, context.code.hash], context.share)


def skipped_documents(gate: Artefact) -> dict[str, dict[str, list[int]]]:
    """Return the numbers of the documents that a mixture's gate leaves out, by source and shard."""
    file = gate.folder / "skipped.json"
    return read_json(file, 1)["sources"] if file.exists() else {}


def training_windows(context: Context, config: TrainingConfig) -> dict[str, Windows]:
    """Open the training windows of each text source of a mixture, without the documents that its gate leaves out."""
    skipped = skipped_documents(context.need("gate"))
    order = (config.data_seed, config.shuffle_shards)
    shift = config.shift_windows
    windows = {}
    for name in config.mixture:
        if f"shards:{name}" not in context.gated:  # A source of media.
            continue
        folder = context.gated[f"shards:{name}"].folder
        listing = read_listing(folder)
        if "url" in listing["shards"][0]:
            from lehr.data.tokens.remote_shards import ShardCache

            cache = context.out.parent / "remote" / name
            shards = with_secrets(context.project, listing["shards"])
            shard_cache = ShardCache(shards, listing["vocab_size"], cache, config.shuffle_shards)
            windows[name] = Windows(name, shard_cache.shards(), config.context, *order, shard_cache.expect, shift)
        else:
            windows[name] = Windows(name, open_shards(folder, skipped.get(name)), config.context, *order, shift=shift)
    return windows


def validation_texts(context: Context, source: str) -> Iterator[str]:
    """Read a source's validation set. The stage needs `validation_needs(source)`, itself or through its gate."""
    role = f"source:{source}"
    artefact = context.need(role) if role in context.spec.needs else context.gated[role]
    return documents(artefact.folder, "validation")
