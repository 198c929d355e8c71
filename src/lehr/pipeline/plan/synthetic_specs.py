"""The stages in which a teacher writes examples, and the needs of those that read them."""

from dataclasses import replace

from lehr.data.io.files import is_remote, list_files
from lehr.errors import MissingFiles
from lehr.params.runtime import Runtime
from lehr.params.synthetic import PAIRS, TEST, Synthetic, is_test, synthetic_name
from lehr.pipeline.plan import workloads
from lehr.pipeline.plan.draft import Plan, problem, require
from lehr.pipeline.spec import Need, Spec

_MOST_BYTES = 20_000_000  # Of text, which is held in memory. That is half a million requests.
_TEACHER_TOKENS = 1024  # In a request and its reply.
_PAIRS_A_BYTE = 0.025  # In one round.


def settled(plan: Plan, name: str) -> Synthetic:
    """Return an entry without the own files that do not exist, or without its teacher if there are own pairs."""
    key, entry = f"synthetic.{name}", plan.params.synthetic[name]
    texts = [source for source, each in plan.params.sources.items() if each.kind == "text"]
    require(f"{key}.source", entry.source, "source of text", texts)
    is_clone = f"sources.{entry.source}.path" in plan.lock.absent  # It has none of the data, and sources.lock decides.

    def existing(path: str | None) -> str | None:
        if path is None or is_remote(path) or (is_clone and path in plan.lock.old):
            return path
        try:
            list_files(path, plan.lock.project.home)
        except MissingFiles:
            plan.lock.old.pop(path, None)
            return None
        return path

    pairs, test = existing(entry.pairs), existing(entry.test)
    if pairs:
        return Synthetic(source=entry.source, pairs=pairs, test=test, **entry.reading().chosen())
    if entry.teacher is None:
        raise problem(f"{key}.pairs", f"{entry.pairs} does not exist, and there is no `teacher` to write pairs.")
    return entry.model_copy(update={"pairs": None, "test": test})


def teacher_of(entry: Synthetic) -> str | None:
    """Return the model of the project that a `settled` entry needs, if it needs one."""
    return None if entry.is_served else entry.teacher


def add_synthetic(plan: Plan, name: str, entry: Synthetic) -> None:
    """Add a `settled` entry's stage. It has one process, which needs a GPU only for a teacher of the project."""
    key = f"synthetic.{name}"
    size = plan.specs[f"sources/{entry.source}"].estimate["text_bytes"]
    if size > _MOST_BYTES:
        cure = f"Give sources.{entry.source} a `max_bytes`."
        raise problem(
            f"{key}.source", f"has {size / 1e6:,.0f} MB of text, and the limit is {_MOST_BYTES // 10**6}. {cure}"
        )
    source = f"sources/{entry.source}"
    needs = {"source": Need(source), "held-out": Need(source, "validation")}
    paths = {f"{key}.{setting}": path for setting in ("pairs", "test") if (path := getattr(entry, setting))}
    runtime, workload = Runtime(accelerator="cpu", devices=1, threads=1), None
    if teacher := teacher_of(entry):
        info = plan.models[teacher]
        if info.max_context < _TEACHER_TOKENS:
            raise problem(f"{key}.teacher", f"{teacher} needs a context of {_TEACHER_TOKENS:,} tokens or more.")
        needs["model"] = Need(f"models/{teacher}")
        runtime = plan.params.entry(teacher).runtime.for_model(info.parameters)
        runtime = runtime.model_copy(update={"devices": 1, "nodes": 1, "hosts": []})
        workload = workloads.of(
            replace(info, four_bit=info.four_bit or bool(entry.quantize)), "score", length=_TEACHER_TOKENS
        )
    files = {where: plan.lock.pin(where, path) for where, path in paths.items()}
    plan.add(Spec.new(f"synthetic/{name}", "synthetic", entry.full(), needs, files, runtime=runtime, workload=workload))


def need_of(plan: Plan, key: str, path: str, for_scoring: bool) -> dict[str, Need]:
    """Return the need of a stage that reads a `synthetic://` path: of the test to score on, and else of the pairs."""
    name = str(synthetic_name(path))
    require(key, name, "entry of `synthetic`", plan.params.synthetic)
    if is_test(path) and not for_scoring:
        raise problem(key, f"nothing may train on the test questions. The pairs are synthetic://{name}.")
    file = TEST if for_scoring else PAIRS
    return {f"synthetic:{name}/{file}": Need(f"synthetic/{name}", file.rpartition("/")[0] or ".")}


def readable(plan: Plan, path: str) -> str | None:
    """Return where the examples of any path can be read now, for an estimate. Those still to be written cannot."""
    name = synthetic_name(path)
    if name is None:
        return path
    published = plan.lock.project.folder(f"synthetic/{name}") / PAIRS
    own = plan.specs[f"synthetic/{name}"].settings["pairs"]
    if own and not is_remote(own) and f"synthetic.{name}.pairs" not in plan.lock.absent:
        return own
    return str(published) if published.exists() else None


def expected_pairs(plan: Plan, path: str) -> float:
    """Guess how many pairs the teacher of a `synthetic://` path will write."""
    entry = plan.params.synthetic[str(synthetic_name(path))]
    return _PAIRS_A_BYTE * entry.rounds * plan.specs[f"sources/{entry.source}"].estimate["text_bytes"]
