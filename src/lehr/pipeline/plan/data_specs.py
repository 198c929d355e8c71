"""The stages that prepare data."""

import math
from collections.abc import Iterable
from typing import Any

from lehr.data.io.files import is_remote, list_files, local_path, without
from lehr.data.model_files import hub_tokenizer, local_tokenizer, tokenizer_on_hub, vocab_size_of
from lehr.disk import digest
from lehr.errors import LehrError
from lehr.params.data import Source, TokenizerSettings, own_settings, share_name
from lehr.params.synthetic import synthetic_name
from lehr.pipeline.plan import media_specs
from lehr.pipeline.plan.draft import Plan, problem, require
from lehr.pipeline.spec import Need, Spec
from lehr.pipeline.store.sources_lock import Pin, pin_files

_HELD_OUT = "validation"  # The folder of an artefact that holds the validation set.
_GUESSED_VOCAB_SIZE = 4096  # For estimates, while a remote tokenizer is not pinned.
_MOST_JOBS = 1000


def add_sources(plan: Plan) -> None:
    """Add a stage for each source."""
    for name, source in plan.params.sources.items():
        if media_specs.is_media(plan, name):
            media_specs.add_source(plan, name, source)
        else:
            _add_source(plan, name, source)


def _add_source(plan: Plan, name: str, source: Source) -> None:
    """Add the stage of a source of text or of ready-made tokens."""
    key = f"sources.{name}"
    settings = own_settings(source.full())
    if source.tokenizer is not None:
        require(f"{key}.tokenizer", source.tokenizer, "tokenizer", [*plan.params.tokenizers, *plan.params.pretrained])
    pin = plan.lock.pin(f"{key}.path", source.path)
    files = {f"{key}.path": pin}
    # `validation` is a path, a size in bytes or a share. A pin lacks a digest while its files cannot be reached.
    if isinstance(source.validation, str):
        files[f"{key}.validation"] = plan.lock.pin(f"{key}.validation", source.validation)
    elif isinstance(source.validation, int) and source.kind == "text" and pin["digest"]:
        settings["validation"] = _locked_share(plan, name, source, pin)
    estimate = {"bytes": min(pin["bytes"], source.max_bytes or math.inf)}
    if source.kind == "text":
        estimate["text_bytes"] = min(_text_bytes(plan, f"{key}.path", source, pin), source.max_bytes or math.inf)
        estimate["jobs"] = min(_MOST_JOBS, math.ceil(estimate["bytes"] / source.job_bytes))
    plan.add(Spec.new(f"sources/{name}", "source", settings, files=files, estimate=estimate))


def _text_bytes(plan: Plan, key: str, source: Source, pin: Pin) -> int:
    """Return the size of a source's text. That of local files is measured, since a PDF's own size says little.

    sources.lock keeps the measurement, so a machine without the files plans the same.
    """
    lock = plan.lock
    reading = [source.reading().chosen(), source.field, source.exclude]
    name = f"text of {source.path} ({digest(reading)[:8]})"
    known = lock.new.get(name) or lock.old.get(name, {})
    if known and known["digest"] == pin["digest"]:
        return known["bytes"]
    if is_remote(source.path) or key in lock.absent:
        return uncompressed_bytes(pin)
    from lehr.data.corpus.documents import text_size

    try:
        size = text_size(source, without(list_files(source.path, lock.project.home), source.exclude))
    except LehrError:  # The source's stage names every file that cannot be read.
        return uncompressed_bytes(pin)
    lock.new[name] = {"digest": pin["digest"], "bytes": size}
    return size


def _locked_share(plan: Plan, name: str, source: Source, pin: Pin) -> float | None:
    """Turn the size of a validation set into a share of the documents, and keep that share in sources.lock.

    A document is held out if its hash is below the share. The share is measured only once, so that documents which
    are added later move no old one between the training set and the validation set. Each `max_bytes` has a share of
    its own, since it decides how much text the share is of.
    """

    def measure() -> Pin:
        from lehr.data.corpus.documents import share_for_size

        files = without(list_files(source.path, plan.lock.project.home, pin.get("revision")), source.exclude)
        unfiltered = source.model_copy(update={"filters": []})  # Sources with one path share this entry.
        return {"share": share_for_size(unfiltered, files, int(source.validation)), "max_bytes": source.max_bytes}

    entry = plan.lock.remote(f"sources.{name}.validation", share_name(source, source.max_bytes), measure)
    return entry["share"] if entry else None


def add_tokenizers(plan: Plan) -> None:
    """Add three stages for each tokenizer: its gate, the tokenizer itself and its audit."""
    sources = plan.params.sources
    text_sources = [name for name, source in sources.items() if source.kind == "text"]
    for name, tokenizer in plan.params.tokenizers.items():
        key, stage = f"tokenizers.{name}", f"tokenizers/{name}"
        for source in tokenizer.train_on:
            require(f"{key}.train_on", source, "source", sources)
            if source not in text_sources:
                raise problem(f"{key}.train_on", f"{source} is `kind: {sources[source].kind}`, and not text.")
        gate = plan.gate(stage, "tokenizer_gate", {source: Need(f"sources/{source}") for source in tokenizer.train_on})
        if tokenizer.train_on and tokenizer.vocab_size is None:
            sizes = [
                plan.specs[f"sources/{source}"].estimate["text_bytes"] or math.inf for source in tokenizer.train_on
            ]
            tokenizer = tokenizer.for_text(sum(sizes))
        files = {}
        if tokenizer.origin:
            pin = _pin_tokenizer(plan, f"{key}.from", tokenizer)
            files[f"{key}.from"] = pin
            plan.vocab_sizes[name] = pin.get("vocab_size")
        else:
            plan.vocab_sizes[name] = tokenizer.asked_size()
        sample = {"text_bytes": min(work_on(plan, tokenizer.train_on)["text_bytes"], tokenizer.sample_bytes)}
        plan.add(Spec.new(stage, "tokenizer", own_settings(tokenizer.full()), {"gate": gate}, files, estimate=sample))
        _add_audit(plan, name, tokenizer, text_sources)


def _add_audit(plan: Plan, name: str, tokenizer: TokenizerSettings, text_sources: list[str]) -> None:
    """Add the stage that reports how well a tokenizer suits each source and language."""
    needs = {"tokenizer": Need(f"tokenizers/{name}")}
    for source in text_sources:
        needs |= validation_needs(plan, source)
        needs[f"text:{source}"] = Need(f"sources/{source}")  # For a source that holds nothing out.
    files = {}
    for language, path in tokenizer.parallel.items():
        key = f"tokenizers.{name}.parallel.{language}"
        files[key] = plan.lock.pin(key, path)
    first_language = next(iter(tokenizer.parallel), None)
    reference = tokenizer.parity_to or first_language
    settings = {"sources": text_sources, "parallel": tokenizer.parallel, "parity_to": reference}
    plan.add(Spec.new(f"audits/tokenizers/{name}", "audit", settings, needs, files))


def _pin_tokenizer(plan: Plan, key: str, tokenizer: TokenizerSettings) -> Pin:
    """Pin a ready-made tokenizer, from this machine or the Hub. The pin is empty while the Hub cannot be reached."""
    origin, lock = str(tokenizer.origin), plan.lock
    name = f"tokenizer {origin}"

    def in_folder() -> Pin:
        files = local_tokenizer(local_path(origin, lock.project.home))
        listed = [list_files(str(path), lock.project.home)[0]._replace(name=each) for each, path in files.items()]
        pin = pin_files(lock.project, name, listed)
        # Finding the vocabulary's size means loading the tokenizer, so the old size stands while the files do.
        old_pin = lock.old.get(name, {})
        known_size = old_pin["vocab_size"] if old_pin.get("digest") == pin["digest"] else None
        return pin | {"vocab_size": known_size or vocab_size_of(files, tokenizer.eos_token)}

    def on_hub() -> Pin:
        try:
            commit = place.commit()
        except ConnectionError:  # An outage is the lock's to handle. It says nothing of whether the name is right.
            raise
        except LehrError as error:
            raise LehrError(f"'{origin}' is not a file or a folder here, and {error}") from None
        files = hub_tokenizer(place, commit)
        return {"revision": commit, "vocab_size": vocab_size_of(files, tokenizer.eos_token)}

    if is_remote(origin) and not origin.startswith("hf://"):
        raise problem(key, "should be a folder, a tokenizer.json or a Hub name. Download the tokenizer first.")
    if not is_remote(origin):
        # `owner/name` may be a folder or a Hub name. What was once pinned as a folder stays one while it is absent.
        spelled_as_path = origin.startswith((".", "/", "~", "package://", "file://")) or origin.endswith(".json")
        if spelled_as_path or name in lock.old or local_path(origin, lock.project.home).exists():
            return lock.local(key, name, in_folder)
    place = tokenizer_on_hub(origin)
    location = place.at(place.revision or "main")
    return lock.remote(key, f"{location}/tokenizer.json", on_hub) or {}


def add_mixture(plan: Plan, model: str, tokenizer: str, sources: list[str]) -> Need:
    """Add the shards of a model's mixture, and its gate, which records them and keeps held-out text out of training.

    Returns the need for the gate.
    """
    entries = {name: plan.params.sources[name] for name in sorted(sources)}
    needs = {"tokenizer": _tokenizer_need(tokenizer)}
    for name, source in entries.items():
        if source.kind == "tokens" and _made_by(plan, source) != tokenizer:
            message = f"these tokens are {source.tokenizer}'s, so {model} cannot train on them with {tokenizer}."
            raise problem(f"sources.{name}.tokenizer", message)
        if media_specs.is_media(plan, name):
            needs |= media_specs.mixture_needs(plan, tokenizer, needs["tokenizer"], name)
        else:
            needs[f"shards:{name}"] = _add_shards(plan, tokenizer, name)
            needs |= validation_needs(plan, name)

    # `overlap: drop` compares the training text with the validation sets and the evaluations' files.
    overlap_modes = {name: source.overlap for name, source in entries.items() if source.kind == "text"}
    for name in overlap_modes:
        needs[f"text:{name}"] = Need(f"sources/{name}")
    ngram_lengths = [entries[name].overlap_words for name, mode in overlap_modes.items() if mode != "ignore"]
    evals = _evaluation_files(plan) if ngram_lengths else {}
    files = {}
    for evaluation in evals.values():
        for key, path in evaluation["paths"].items():
            files[key] = plan.lock.pin(key, path)
    settings: dict[str, Any] = {
        "sources": [name for name in entries if f"source:{name}" in needs],
        "checks": overlap_modes,
        "words": min(ngram_lengths, default=None),
        "evals": evals,
    }
    divided = [name for name in overlap_modes if entries[name].adjust_split and entries[name].validation]
    if divided and len(overlap_modes) > 1:
        settings["divided"] = divided  # These may hold out passages, which no hash of a document finds.
    has_small = any(work_on(plan, [name])["jobs"] == 0 for name in settings.get("divided", ()))
    searched = [name for name, mode in overlap_modes.items() if mode == "drop" or (has_small and mode != "ignore")]
    work = work_on(plan, searched)
    return plan.add(
        Spec.new(f"gates/models/{model}", "gate", settings, needs, files, rule="mixture_gate", estimate=work)
    )


def _evaluation_files(plan: Plan) -> dict[str, dict[str, Any]]:
    """Return the paths of each evaluation's text, and how they are read. A file of labels holds no text to leak."""
    found = {}
    for name, entry in plan.params.evals.items():
        paths = {f"evals.{name}.{key}": path for key, path in entry.paths().items() if key != "labels"}
        if synthetic_name(entry.path) is None:  # Those questions are written from the text, and are not in it.
            found[name] = {"paths": paths, "reading": entry.reading().full()}
    return found


def _made_by(plan: Plan, source: Source) -> str:
    """Return the folder under shards/ of the tokenizer that made a source's ready-made tokens."""
    if source.tokenizer in plan.params.tokenizers:
        return str(source.tokenizer)
    return f"{source.tokenizer}.model"


def _tokenizer_need(tokenizer: str) -> Need:
    if "." in tokenizer:  # NAME.model is a downloaded model's own tokenizer. No other name has a dot.
        return Need(f"models/{tokenizer.removesuffix('.model')}")
    return Need(f"tokenizers/{tokenizer}")


def _add_shards(plan: Plan, tokenizer: str, name: str) -> Need:
    source = plan.params.sources[name]
    stage = f"shards/{tokenizer}/{name}"
    needs = {"tokenizer": _tokenizer_need(tokenizer), "source": Need(f"sources/{name}")}
    if source.kind == "tokens":
        return plan.add(Spec.new(stage, "shards", {"ready": True}, needs))
    return plan.add(Spec.new(stage, "shards", needs=needs, estimate=work_on(plan, [name])))


def work_on(plan: Plan, sources: Iterable[str]) -> dict[str, float]:
    """Return the estimate of a stage that goes through the text of some sources. Small ones add no job."""
    estimates = [plan.specs[f"sources/{name}"].estimate for name in sources]
    jobs = sum(each["jobs"] for each in estimates if each.get("jobs", 0) > 1)
    return {"text_bytes": sum(each.get("text_bytes", 0) for each in estimates), "jobs": min(_MOST_JOBS, jobs)}


def add_unused_shards(plan: Plan) -> None:
    """Add the shards stages that no mixture asked for, since dvc.yaml has one for every tokenizer and source.

    Those that nothing reads are marked `unused`, and do no work.
    """
    downloaded = [f"{model}.model" for model in plan.params.pretrained]
    tokenizers = [*plan.params.tokenizers, *downloaded]
    for name, source in plan.params.sources.items():
        if source.kind == "tokens":  # Every model is scored on what it holds out, which this stage decodes.
            _add_shards(plan, _made_by(plan, source), name)
        for tokenizer in tokenizers:
            stage = f"shards/{tokenizer}/{name}"
            if stage not in plan.specs:
                plan.add(Spec.new(stage, "shards", {"unused": True}))


def validation_needs(plan: Plan, source: str) -> dict[str, Need]:
    """Return the needs of a stage that calls `validation_texts` on a source."""
    entry = plan.params.sources[source]
    if entry.kind == "tokens":  # It takes the tokenizer to turn these into text, so the shards stage does that.
        stage = f"shards/{_made_by(plan, entry)}/{source}"
    else:
        stage = f"sources/{source}"
    return {f"source:{source}": Need(stage, _HELD_OUT)}


def estimated_tokens(plan: Plan, tokenizer: str, source: str) -> float | None:
    """Estimate how many training tokens a source has. Returns None for media, and if its size is not known."""
    entry = plan.params.sources[source]
    spec = plan.specs[f"sources/{source}"]
    size = spec.estimate.get("bytes")
    if not size or media_specs.is_media(plan, source):
        return None
    if entry.kind == "tokens":
        vocab_size = plan.vocab_sizes.get(tokenizer) or _GUESSED_VOCAB_SIZE
        is_16_bit = entry.dtype == "uint16" or (entry.dtype is None and vocab_size <= 2**16)
        return size / (2 if is_16_bit else 4)
    share = spec.settings["validation"]
    training_share = 1 - share if isinstance(share, float) else 1
    return training_share * spec.estimate["text_bytes"] / bytes_a_token(plan, tokenizer)


def uncompressed_bytes(pin: Pin) -> int:
    """Estimate the size of the text in a pin's files. Text compresses to about a third."""
    return pin["bytes"] + 2 * pin.get("compressed", 0)  # `bytes` has counted the compressed files once already.


def bytes_a_token(plan: Plan, tokenizer: str) -> float:
    """Guess the bytes of text per token, for a tokenizer that may not exist yet."""
    vocab_size = plan.vocab_sizes.get(tokenizer) or _GUESSED_VOCAB_SIZE
    # This line fits English, where 384 entries give 1.9 and 4,096 give 3.7.
    return min(4.2, 0.55 * math.log2(vocab_size) - 2.8) if vocab_size >= 300 else 1
