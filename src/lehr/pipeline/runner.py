"""Running one stage: find its result in the store, or build it there, and publish it."""

import importlib
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lehr
from lehr.console import say, warn
from lehr.disk import read_json
from lehr.errors import LehrError, is_out_of_memory
from lehr.pipeline.context import Context
from lehr.pipeline.kinds import KINDS
from lehr.pipeline.project import MANIFEST, REPORT, Project
from lehr.pipeline.spec import FORMAT, Artefact, Spec
from lehr.pipeline.stage_secrets import with_secrets
from lehr.pipeline.startup import lasting
from lehr.pipeline.store.contents import StoreContents, read_record
from lehr.pipeline.store.entries import Code, Entry
from lehr.pipeline.store.held_inputs import holding, mismatch

if TYPE_CHECKING:
    from lehr.train.parallel.ranks import Ranks

_LIBRARIES = (
    *("torch", "numpy", "tokenizers", "pyarrow", "pandas", "scipy"),
    *("transformers", "peft", "gguf", "av", "lm_eval"),
)


def locate(project: Project, stage: str) -> tuple[Context, Entry]:
    """Return a planned stage, with its needs as results/ has them now, and its place in the store."""
    launch = _read_launch(project, stage)
    spec = Spec.from_essence(with_secrets(project, read_json(project.spec_file(stage))))
    artefacts = {need.stage: _published(project, need.stage) for need in spec.needs.values()}
    return _context(project, spec, artefacts, launch)


@contextmanager
def holding_inputs(context: Context) -> Iterator[None]:
    """Point a located stage at the store's copies of its inputs, which stay as they are until the block ends."""
    problem = mismatch(context.artefacts)
    if problem is not None:
        message = f"{context.spec.id}: {problem}, as happens when two commands run at once. Run the pipeline again."
        if context.spec.id != REPORT:
            raise LehrError(message)
        warn(message)  # Each result that the report quotes is still right in itself.
    with holding(context.project, context.spec, context.artefacts) as (needs, gated):
        context.artefacts = needs
        context.gated = gated
        yield


def publish_if_cached(project: Project, stage: str) -> bool:
    """Publish a stage's result if the store has it, and say whether it had."""
    context, entry = locate(project, stage)
    with entry.locked():
        return _published_from_store(entry, context.code)


def run_stage(project: Project, stage: str) -> None:
    """Bring one stage's artefact up to date with its spec file. Under torchrun, every rank calls this."""
    launch = _read_launch(project, stage)
    several_ranks = launch["torchrun"] and int(os.environ.get("WORLD_SIZE", 1)) > 1
    with ExitStack() as held:
        ranks = None
        if several_ranks:
            ranks = _join(launch, held)
            claim = ranks.lead(lambda: _claim(project, stage, held))
        else:  # A lone process asks the store before it pays for importing torch.
            claim = _claim(project, stage, held)
        if claim is None:
            return
        if launch["torchrun"] and ranks is None:
            ranks = _join(launch, held)
        if not launch["torchrun"] and "workload" in launch:  # Under torchrun, the launcher has made this check.
            from lehr.pipeline.memory.limits import require_memory

            require_memory(stage, launch)

        needs = {need: Artefact.at(Path(folder)) for need, folder in claim["needs"].items()}
        spec = Spec.from_essence(with_secrets(project, claim["spec"]))
        context, entry = _context(project, spec, needs, launch)
        context.gated = {role: Artefact.at(Path(folder)) for role, folder in claim["gated"].items()}
        context.joined = ranks
        manifest = _build(context, entry)
        if ranks is None or ranks.leader:
            built = entry.commit(manifest)
            entry.publish(built)
            _announce(built)


def build_ahead(project: Project, stage: str) -> None:
    """Build a stage of one process into the store, for its own job to publish. results/ is that job's to write."""
    context, entry = locate(project, stage)
    with ExitStack() as held:
        held.enter_context(entry.locked())
        if entry.finished(context.code) is not None:
            return
        _begin(context, entry, held)
        context.joined = _join(context.launch, held)
        entry.commit(_build(context, entry))
        entry.record(ahead=True)


def _claim(project: Project, stage: str, held: ExitStack) -> dict[str, Any] | None:
    """Lock a stage and its inputs, and return what to build from. Return None if the store had the result.

    One rank decides this for all, since the plan or results/ could change between two ranks' looks at them.
    """
    context, entry = locate(project, stage)
    held.enter_context(entry.locked())
    if _published_from_store(entry, context.code):
        return None
    _begin(context, entry, held)
    return {
        "spec": context.spec.essence(),
        "needs": {need: str(artefact.folder) for need, artefact in context.artefacts.items()},
        "gated": {role: str(artefact.folder) for role, artefact in context.gated.items()},
    }


def _begin(context: Context, entry: Entry, held: ExitStack) -> None:
    """Hold a stage's inputs, and make its locked entry ready for the work."""
    held.enter_context(holding_inputs(context))
    if KINDS[context.spec.kind].trains:
        _look_ahead(context)
    entry.begin(context.code)
    entry.describe(context.spec, context.spec.inputs(context.artefacts))


def _look_ahead(context: Context) -> None:
    """Warn if a model will train steps again."""
    from lehr.pipeline.edits.restart import warn_of_restart
    from lehr.pipeline.edits.resume import StoredTraining, forecast

    store = StoreContents(context.project)
    ahead = forecast(StoredTraining(store), context.spec, context.spec.inputs(context.artefacts), context.code)
    warn_of_restart(context, store, ahead)


def _read_launch(project: Project, stage: str) -> dict[str, Any]:
    if not project.launch_file(stage).exists():
        raise LehrError(f"{stage} has not been planned. Run it through `snakemake` or `dvc repro`.")
    return read_json(project.launch_file(stage))


def _context(
    project: Project, spec: Spec, artefacts: dict[str, Artefact], launch: dict[str, Any]
) -> tuple[Context, Entry]:
    entry = Entry(project, spec.id, spec.fingerprint(artefacts))
    return Context(project, spec, entry.partial, artefacts, Code(**launch["code"]), launch), entry


def _join(launch: dict[str, Any], held: ExitStack) -> "Ranks":
    """Join the other processes that torchrun has started."""
    with lasting():
        from lehr.params.runtime import Runtime
        from lehr.train.parallel.ranks import join

    runtime = Runtime.model_validate(launch["runtime"])
    return held.enter_context(join(runtime.threads_each(), accelerator=runtime.accelerator))


def _published_from_store(entry: Entry, code: Code) -> bool:
    found = entry.finished(code)
    if found is None:
        return False
    entry.publish(found)
    if read_record(entry.folder).get("ahead"):  # To the user it is fresh, although another job has built it.
        entry.record(ahead=False)
    else:
        say(f"{entry.stage}: cached")
    _announce(found)
    return True


def _build(context: Context, entry: Entry) -> dict[str, Any]:
    """Do the stage's work, and return its manifest without the list of files."""
    spec = context.spec
    started = time.perf_counter()
    parent = context.need("model") if "model" in spec.needs else None
    if parent is not None and parent.status != "done":
        facts = {"status": "skipped", "reason": f"{parent.manifest['stage']} {parent.status}"}
    else:
        with lasting():
            module = importlib.import_module(KINDS[spec.kind].module)
        with _explaining_out_of_memory(spec.id), _naming_plugins(context):
            facts = module.run(context)
    versions = {name: metadata.version(name) for name in _LIBRARIES if name in sys.modules}
    return {
        "format": FORMAT,
        "stage": spec.id,
        "status": facts.pop("status", "done"),
        "fingerprint": entry.fingerprint,
        "spec": spec.essence(),
        "inputs": spec.inputs(context.artefacts),
        "code": context.code.hash,
        "versions": {"lehr": lehr.__version__, "python": platform.python_version(), **versions},
        "seconds": round(time.perf_counter() - started, 3),
        "facts": facts,
    }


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


def _published(project: Project, stage: str) -> Artefact:
    if not (project.folder(stage) / MANIFEST).exists():
        raise LehrError(f"{stage} is not built. Run `snakemake --cores all` or `dvc repro`, or fetch it: `dvc pull`.")
    return Artefact.at(project.folder(stage))


def _announce(artefact: Artefact) -> None:
    """Say what the user must know of a result, also when it came from the store."""
    if artefact.status != "done":
        warn(f"{artefact.manifest['stage']} {artefact.status}: {artefact.facts['reason']}")
    if message := artefact.facts.get("message"):
        say(message)
