"""What has changed between two specs of a stage, in the keys of params.yaml."""

import re
from collections.abc import Mapping
from typing import Any

from lehr.pipeline.spec import Artefact, Spec
from lehr.pipeline.store.contents import StoreContents

FIXED_FAULT = "an earlier lehr built it with a fault that is fixed"
_MOST_KEYS = 3
# The spec of a run, a cooldown or a phase counts in steps, and under names of its own.
_WRITTEN_AS = {
    "sequences": "batch_tokens",
    "senses": "media",
    "branch": "at",
    "recipe.tokens": "tokens",
    "recipe": "recipe",
    "curve.steps": "tokens",
    "curve.warmup": "schedule.warmup",
    "curve.decays": "schedule",
    "length.epochs": "epochs",
    "length.schedule": "schedule",
    "lora.embeddings": "adapt_embeddings",
    **{f"lora.{key}": key for key in ("rank", "alpha", "dropout", "targets")},
    "marks.branches": "branch_points",
    "marks.checkpoints": "checkpoint_every",
    "marks.snapshots": "snapshot_every",
    "marks.evals": "eval_every",
    "marks.keep_snapshots": "keep_snapshots",
}
_IN_STEPS = {"schedule", "schedule.warmup", "branch_points", "short_context"}
# An edit to a key moves these too. They are not named beside it, since the user need not have touched them.
_FOLLOWERS = {
    "epochs": {"tokens", *_IN_STEPS},
    "rank": {"alpha"},
    "model.context": {"context", "batch_tokens"},
    "context": {"batch_tokens"},
    "batch_tokens": {*_IN_STEPS, "tokens", "at", "checkpoint_every", "snapshot_every", "eval_every"},
    "at": {"tokens", "schedule"},
    "tokens": _IN_STEPS,
    "schedule": {"branch_points", "at"},
    "schedule.warmup": {"schedule", "branch_points"},
    "seed": {"data_seed"},
}


def change_since(
    store: StoreContents,
    essence: Mapping[str, Any] | None,
    inputs: Mapping[str, str],
    spec: Spec,
    needs: Mapping[str, Artefact],
) -> str:
    """Say how a stage differs from the essence and the inputs that it had, or return "" if it does not.

    Only the needs that are at hand count. The essence is None if its record was lost.
    """
    if essence is None:
        return "its settings or its data changed"
    return _own_change(essence, spec) or _input_change(store, inputs, spec, needs)


def has_only_another_test(before: Artefact, spec: Spec, needs: Mapping[str, Artefact]) -> bool:
    """Whether a `synthetic` stage differs from an earlier result in its test alone, and so starts from the same pairs.

    Without a file of test questions, some of the user's own pairs are set aside for the test.
    """

    def but_for_the_test(essence: Mapping[str, Any]) -> dict[str, Any]:
        files = {key: pin for key, pin in essence["files"].items() if key != f"synthetic.{spec.name}.test"}
        return {**essence, "settings": essence["settings"] | {"test": None}, "files": files}

    if but_for_the_test(before.manifest["spec"]) != but_for_the_test(spec.essence()):
        return False
    if any(need.stage not in needs for need in spec.needs.values()) or before.manifest["inputs"] != spec.inputs(needs):
        return False
    had_all_pairs = before.settings["test"] or not before.facts.get("test_questions")
    return not spec.settings["pairs"] or bool(had_all_pairs and spec.settings["test"])


def _own_change(before: Mapping[str, Any], spec: Spec) -> str:
    now = spec.essence()
    if before["kind"] != now["kind"]:
        return "it moved to another section"
    if before["revision"] != now["revision"]:
        return FIXED_FAULT
    renamed = _renamed_source(before["settings"], now["settings"])
    if renamed:
        return renamed
    keys = _differences(before["settings"], now["settings"])
    if spec.kind == "pretrain":
        keys = _as_written(keys, before["settings"], now["settings"])
    if spec.kind == "export":
        keys = ["what its model card says" if key == "lineage" else key for key in keys]
    if keys:
        # A plug-in's record is not a key that the user wrote.
        names = list(dict.fromkeys(re.sub(r"(.*)\.plugin\.\w+$", r"the code of \1", key) for key in keys))
        return f"{', '.join(names[:_MOST_KEYS])} changed"
    for key, pin in now["files"].items():
        if before["files"].get(key) != pin:
            return f"the files of {key} changed"
    earlier_parent = before["needs"].get("model", {}).get("stage")
    if earlier_parent != now["needs"].get("model", {}).get("stage"):
        return "from changed"
    return "" if before == now else "its inputs changed"


def _input_change(store: StoreContents, before: Mapping[str, str], spec: Spec, needs: Mapping[str, Artefact]) -> str:
    for role, need in spec.needs.items():
        artefact = needs.get(need.stage)
        if artefact is None or artefact.digest(need) == before.get(role):
            continue
        if role != "gate":
            return f"{need.stage} changed"
        earlier = next((gate for gate in store.results(need.stage) if gate.digest(need) == before.get(role)), None)
        return _gate_change(earlier, artefact)
    return ""


def _gate_change(before: Artefact | None, now: Artefact) -> str:
    """A gate is no stage that the user wrote, so name what lies behind it."""
    if before is None:
        return "its data or its tokenizer changed"
    for role, need in now.manifest["spec"]["needs"].items():
        earlier_stage = before.manifest["spec"]["needs"].get(role, need)["stage"]
        if earlier_stage != need["stage"]:
            return f"it reads {need['stage']} in place of {earlier_stage}"
        if before.manifest["inputs"].get(role) != now.manifest["inputs"][role]:
            return f"{need['stage']} changed"
    return "other documents are left out as held-out text"


def _renamed_source(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    old_mixture, new_mixture = before.get("mixture", {}), now.get("mixture", {})
    gone = [name for name in old_mixture if name not in new_mixture]
    added = [name for name in new_mixture if name not in old_mixture]
    if not gone or len(gone) != len(added):
        return ""
    return (
        f"mixture has {added[0]} in place of {gone[0]} (a source's name seeds the order of its data, so a renamed "
        "source gives other weights)"
    )


def _as_written(keys: list[str], before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    written = []
    for key in keys:
        prefix = next((name for name in _WRITTEN_AS if f"{key}.".startswith(f"{name}.")), None)
        written.append(_WRITTEN_AS[prefix] if prefix else key)
    if any(key.startswith("model.") for key in written) and before["sequences"] == now["sequences"]:
        written = [key for key in written if key not in _IN_STEPS | {"tokens"}]  # As `tokens: 20x` follows the size.
    chosen_before, chosen_now = (set((each["recipe"] or {}).get("sets", ())) for each in (before, now))
    if chosen_before and chosen_now:  # What the recipe has moved, the user has not touched.
        written = [key for key in written if key not in {"recipe", *(chosen_before & chosen_now)}]
    for key, followers in _FOLLOWERS.items():
        if key in written:
            written = [other for other in written if other not in followers]
    return written


def _differences(before: Any, now: Any, key: str = "") -> list[str]:
    """List the dotted keys at which two nested settings differ. A missing block counts as an empty one."""
    both_blocks = isinstance(before, dict | None) and isinstance(now, dict | None)
    if not both_blocks or not (before or now):
        return [] if before == now else [key]
    before, now = before or {}, now or {}
    keys = []
    for name in {**now, **before}:
        keys += _differences(before.get(name), now.get(name), f"{key}.{name}" if key else name)
    return keys
