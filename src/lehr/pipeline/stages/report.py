"""Gather every stage's facts into the summary and the table."""

from typing import Any

import pandas as pd

from lehr.disk import read_json, write_json
from lehr.pipeline.context import Context

_KINDS = {"runs": "run", "cooldowns": "cooldown", "phases": "phase"}


def run(context: Context) -> dict[str, Any]:
    """Write summary.json, metrics.json and the table."""
    models: dict[str, Any] = {}
    for stage, model in context.artefacts.items():
        if stage.startswith("models/"):
            name, facts = stage.removeprefix("models/"), model.facts
            origin = model.manifest["spec"]["needs"].get("model")
            section = context.settings["models"][name]
            models[name] = {
                "kind": _KINDS.get(section, section),
                "status": model.status,
                "parent": origin and origin["stage"].removeprefix("models/"),
                **{key: facts.get(key) for key in ("parameters", "cooled", "train_seconds", "own_tokens")},
                "evals": {},
            }
            if model.status == "done":
                models[name] |= read_json(context.need(f"evals/{name}").folder / "scores.json")
    sources = {s.removeprefix("sources/"): a.facts for s, a in context.artefacts.items() if s.startswith("sources/")}
    write_json(context.out / "summary.json", {"format": 1, "models": models, "sources": sources})
    metrics = {name: {k: round(v["bpb"], 4) for k, v in model["evals"].items()} for name, model in models.items()}
    write_json(context.out / "metrics.json", metrics)
    table = pd.DataFrame([{"model": n, "parameters": m["parameters"], **metrics[n]} for n, m in models.items()])
    table.to_csv(context.out / "scaling.csv", index=False)
    for name in ("dashboard.html", "scaling.md", "scaling.tex", "curves.csv"):
        (context.out / name).write_text(table.to_string())
    return {"message": table.to_string(index=False)}
