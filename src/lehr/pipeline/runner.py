"""Running one stage: find its result in the store, or build it there, and publish it.

Starting up is most of the time of a small stage, so this imports pydantic and torch only for the stages that use them.
"""

import gc
import importlib
import os
import platform
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lehr
from lehr.console import say, warn
from lehr.disk import read_json
from lehr.errors import LehrError, is_out_of_memory
from lehr.pipeline.context import Context
from lehr.pipeline.project import MANIFEST, Project
from lehr.pipeline.spec import FORMAT, Artefact, Spec, with_secrets
from lehr.pipeline.store.contents import StoreContents, read_record
from lehr.pipeline.store.publishing import publish

if TYPE_CHECKING:
    from lehr.data.pieces import Share
    from lehr.train.ranks import Ranks

_LIBRARIES = (
    *("torch", "numpy", "tokenizers", "pyarrow", "pandas", "scipy"),
    *("transformers", "peft", "gguf", "av", "lm_eval"),
)
_version_of = cache(metadata.version)


def run_stage(project: Project, stage: str) -> None:
    """Bring one stage's artefact up to date with its spec file. Under torchrun, every rank calls this."""
    launch = _read_launch(project, stage)
    with ExitStack() as held:
        if launch["torchrun"] and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            context = _claim_on_leader(project, stage, _join(launch, held), held)
        else:  # A lone process asks the store before it pays for importing torch.
            context = _claim(project, stage, held)
        if context is None:
            return
        manifest = _build(context, held)
        if context.joined is None or context.joined.leader:
            _publish(context, context.entry.commit(manifest))


def publish_if_cached(project: Project, stage: str) -> bool:
    """Publish a stage's result if the store has it, and say whether it had."""
    context = context_of(project, stage)
    with context.entry.locked():
        return _published_from_store(context)


def build_ahead(project: Project, stage: str) -> None:
    """Build a stage of one process into the store, for its own job to publish. results/ is that job's to write."""
    context = context_of(project, stage)
    with context.entry.locked(), ExitStack() as held:
        if context.entry.finished(context.code) is None:
            _begin(context, held)
            context.entry.commit(_build(context, held))
            context.entry.record(ahead=True)


def run_share(project: Project, stage: str, share: "Share") -> None:
    """Do a share of a stage's work into the cache, unless the store has the whole stage."""
    from lehr.data.pieces import ShareDone

    context = context_of(project, stage, share)
    if context.entry.finished(context.code) is None:
        with context.holding_inputs(), _naming_plugins(context), suppress(ShareDone):
            importlib.import_module(context.launch["module"]).run(context)


def context_of(project: Project, stage: str, share: "Share | None" = None) -> Context:
    """Return a planned stage, with its needs as results/ has them now."""
    launch = _read_launch(project, stage)
    spec = Spec.from_essence(with_secrets(project, read_json(project.spec_file(stage))))
    spec = spec.without_models() if share else spec
    folders = {need.stage: project.folder(need.stage) for need in spec.needs.values()}
    for need, folder in folders.items():
        if not (folder / MANIFEST).exists():
            raise LehrError(f"{need} is not built. Run `snakemake --cores all` or `dvc repro`, or `dvc pull`.")
    return Context(project, spec, _artefacts(folders), launch, share=share)


def _read_launch(project: Project, stage: str) -> dict[str, Any]:
    launch = read_json(project.launch_file(stage)) if project.launch_file(stage).exists() else {}
    if "module" not in launch:
        raise LehrError(f"{stage} has not been planned. Run it through `snakemake` or `dvc repro`.")
    return launch


def _claim(project: Project, stage: str, held: ExitStack) -> Context | None:
    """Lock a stage and its inputs, and make it ready for the work. Return None if the store had the result."""
    context = context_of(project, stage)
    held.enter_context(context.entry.locked())
    if _published_from_store(context):
        return None
    _begin(context, held)
    return context


def _claim_on_leader(project: Project, stage: str, ranks: "Ranks", held: ExitStack) -> Context | None:
    """One rank claims for all, since the plan or results/ could change between two ranks' looks at them."""

    def claim_as_json() -> list[Any] | None:
        context = _claim(project, stage, held)
        if context is None:
            return None
        return [context.spec.essence(), context.launch, _folders(context.artefacts), _folders(context.gated)]

    claim = ranks.lead(claim_as_json)
    if claim is None:
        return None
    essence, launch, needs, gated = claim
    spec = Spec.from_essence(with_secrets(project, essence))
    context = Context(project, spec, _artefacts(needs), launch, ranks)
    context.gated = _artefacts(gated)
    return context


def _folders(artefacts: dict[str, Artefact]) -> dict[str, str]:
    return {key: str(artefact.folder) for key, artefact in artefacts.items()}


def _artefacts(folders: Mapping[str, Path | str]) -> dict[str, Artefact]:
    return {key: Artefact.at(Path(folder)) for key, folder in folders.items()}


def _join(launch: dict[str, Any], held: ExitStack) -> "Ranks":
    """Join the other processes that torchrun has started."""
    with lasting():
        from lehr.params.runtime import Runtime
        from lehr.train.ranks import join

    runtime = Runtime.model_validate(launch["runtime"])
    return held.enter_context(join(runtime.threads_each(), accelerator=runtime.accelerator))


def _begin(context: Context, held: ExitStack) -> None:
    """Hold a stage's inputs, warn if it will train steps again, and make its locked entry ready."""
    held.enter_context(context.holding_inputs())
    spec = context.spec
    # A mirror has the same run's checkpoints, or the stage stops.
    if context.launch["trains"] and not context.runtime.mirror:
        from lehr.pipeline.forecast import restart_at_hand

        if notice := restart_at_hand(StoreContents(context.project), spec, context.artefacts, context.code):
            warn(notice)
    context.entry.begin(context.code, spec, spec.inputs(context.artefacts))


def _build(context: Context, held: ExitStack) -> dict[str, Any]:
    """Do the stage's work, and return its manifest without the list of files."""
    spec, launch = context.spec, context.launch
    if launch["torchrun"]:
        context.joined = context.joined or _join(launch, held)
    elif "workload" in launch:  # Under torchrun, the launcher has made this check.
        from lehr.pipeline.memory_limits import require_memory

        require_memory(spec.id, launch)
    started = time.perf_counter()
    failed = _failed_model(context)
    if failed is not None:
        facts = {"status": "skipped", "reason": f"{failed.manifest['stage']} {failed.status}"}
    else:
        with lasting():
            module = importlib.import_module(launch["module"])
        with _explaining_out_of_memory(spec.id), _naming_plugins(context):
            facts = module.run(context)
    versions = {name: _version_of(name) for name in _LIBRARIES if name in sys.modules}
    return {
        "format": FORMAT,
        "stage": spec.id,
        "status": facts.pop("status", "done"),
        "fingerprint": context.entry.fingerprint,
        "spec": spec.essence(),
        "inputs": spec.inputs(context.artefacts),
        "code": context.code.hash,
        "versions": {"lehr": lehr.__version__, "python": platform.python_version(), **versions},
        "seconds": round(time.perf_counter() - started, 3),
        "facts": facts,
    }


def _failed_model(context: Context) -> Artefact | None:
    """Return a need that diverged or was skipped: the stage's `model`, or for training any other, such as a teacher."""
    roles = [role for role in context.spec.needs if role == "model" or context.launch["trains"]]
    return next((need for need in map(context.need, roles) if need.status != "done"), None)


def _naming_plugins(context: Context) -> AbstractContextManager[None]:
    files = context.launch.get("plugins")
    if not files:  # The registry imports pydantic, which the smallest stages do without.
        return nullcontext()
    from lehr.registry.lookup import naming

    return naming(context.project.root / file for file in files)


@contextmanager
def _explaining_out_of_memory(stage: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0] or "an allocation failed"
        raise LehrError(f"{stage} ran out of memory, of which `lehr plan` estimates its need: {cause}") from None


def _published_from_store(context: Context) -> bool:
    entry = context.entry
    found = entry.finished(context.code)
    if found is None:
        return False
    if read_record(entry.folder).get("ahead"):  # To the user it is fresh, although another job has built it.
        entry.record(ahead=False)
    else:
        say(f"{entry.stage}: cached")
    _publish(context, found)
    return True


def _publish(context: Context, artefact: Artefact) -> None:
    """Link a result into results/, and say what the user must know of it."""
    publish(context.project, context.spec.id, artefact)
    if artefact.status != "done":
        warn(f"{context.spec.id} {artefact.status}: {artefact.facts['reason']}")
    if message := artefact.facts.get("message"):
        say(message)


@contextmanager
def lasting() -> Iterator[None]:
    """Turn the garbage collector off for a block that imports much, and hide what then exists from later collections.

    Modules last as long as the process, so looking for garbage in them is wasted. Where torch is imported, this saves
    about a second, half of it at exit.
    """
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()
