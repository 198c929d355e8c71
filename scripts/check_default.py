"""After the default pipeline has run here: does the study show what it should?"""

import json
import sys
from pathlib import Path


def faults_of(summary: dict) -> list[str]:
    """Return what the study fails to show."""
    models = summary["models"]
    unfinished = [f"{name} is {model['status']}" for name, model in models.items() if model["status"] != "done"]
    if unfinished:
        return unfinished
    (law,) = summary["laws"]
    fit = law["fit"]
    if fit["verdict"] != "pinned":
        return fit["reasons"]

    faults = []
    if fit["holdout"]["worst_error"] > 0.02:
        faults.append(f"the largest size is predicted with an error of {fit['holdout']['worst_error']:.1%}")
    size = min(law["frontier"], key=lambda optimum: abs(optimum["times"] - 10))["parameters"]
    if size["high"] > 5 * size["low"]:
        faults.append(
            f"the best size at ten times the compute is anything from {size['low']:.0f} to {size['high']:.0f}"
        )
    against = models["tuned"]["against_parent"]
    if against["outcome"] not in ("improves", "trade-off"):
        faults.append(f"the fine-tune's outcome is {against['outcome']}")
    tasks = [name for name, change in against["scores"].items() if change["measure"] == "accuracy"]
    if set(tasks).isdisjoint(against["gained"]):
        faults.append("the fine-tune gains on no questions that it did not train on")
    return faults


if __name__ == "__main__":
    faults = faults_of(json.loads(Path("results/summary.json").read_text()))
    if faults:
        sys.exit("\n".join(faults))
    print("The default study shows what it should.")
