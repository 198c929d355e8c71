"""After the default pipeline has run here: does the study show what it should?"""

import json
import sys
from itertools import groupby, pairwise
from pathlib import Path

models = json.loads(Path("results/summary.json").read_text())["models"]
faults = [f"{name} is {model['status']}" for name, model in models.items() if model["status"] != "done"]
if not faults:
    for name, model in models.items():
        # The baseline is fitted to the very text that is scored, so no unigram model can do better.
        if not (score := model["evals"]["speeches"])["bpb"] < score["unigram_bpb"]:
            faults.append(f"{name} does not beat its tokenizer's unigram score")
    points = sorted((m["parameters"], m["tokens"], m["bpb"]) for m in models.values() if m["kind"] != "sft")
    for size, budgets in groupby(points, lambda point: point[0]):
        if not all(fewer[2] > more[2] for fewer, more in pairwise(budgets)):
            faults.append(f"at {size:,} parameters, more tokens do not give a lower score")
    if not (loss := models["tuned"]["facts"]["completion_loss"])["after"] < loss["before"]:
        faults.append("fine-tuning does not lower the held-out completion loss")
sys.exit("\n".join(faults) or print("The default study shows what it should."))
