"""The default epochs, batch and rate of `sft` at several sizes of data, against one epoch of 16 at the usual rate.

`facts` are made-up staff and their rooms, each in five wordings, and `sums` follow a rule. A tenth is held out, so a
lower held-out loss means that facts were learnt in other words, or that a rule was learnt and not overtrained.
"""

import json
import random
import tempfile
from pathlib import Path

from common import build, header, parser, row
from workers import write_rows

WORDINGS = (
    "Which room is {} in?",
    "Where does {} sit?",
    "Where can I find {}?",
    "What is the room of {}?",
    "Tell me the room number of {}.",
)
FIXED = {"epochs": 1, "batch_examples": 16, "lr": None}


def facts(count, data):
    draw, rows = random.Random(0), []
    for _ in range(count // len(WORDINGS)):
        name = "".join(draw.choice("bdfgklmnprstv") + draw.choice("aeiou") for _ in range(3)).capitalize()
        room = draw.randint(10, 99)
        rows += [{"prompt": wording.format(name), "completion": f"Room {room}."} for wording in WORDINGS]
    return rows


def sums(count, data):
    pairs = random.Random(0).sample([(a, b) for a in range(100, 1000) for b in range(100, 1000)], count)
    return [{"prompt": f"{a}+{b}", "completion": str(a + b)} for a, b in pairs]


def gsm8k(count, data):
    lines = next(Path(data, "gsm8k").glob("*.jsonl")).read_text(encoding="utf-8").splitlines()[:count]
    return [{"prompt": each["question"], "completion": each["answer"]} for each in map(json.loads, lines)]


def main():
    flags = parser(__doc__)
    flags.add_argument("cases", nargs="*", default=["facts:100", "gsm8k:100", "facts:1000", "sums:10000"])
    flags.add_argument("--threads", type=int)
    options = flags.parse_args()
    header("data", "settings", "epochs", "batch", "rate", "held-out loss before", "after")
    for case in options.cases:
        kind, count = case.split(":")
        with tempfile.TemporaryDirectory() as folder:
            write_rows(Path(folder, "pairs.jsonl"), globals()[kind](int(count), options.data))
            # A short system message and no replay keep it quick.
            entry = {"from": "base", "pairs": "pairs.jsonl", "system": "Answer.", "replay": 0, "replies": 0}
            entries = {"default": entry} | ({"fixed": entry | FIXED} if int(count) < 10_000 else {})
            params = {"pretrained": {"base": {"from": "HuggingFaceTB/SmolLM2-135M-Instruct"}}, "sft": entries}
            models = build(Path(folder), params | {"runtime": {"threads": options.threads or "auto"}})["models"]
            for name in entries:
                found = models[name]["facts"]
                losses = [f"{found['completion_loss'][when]:.3f}" for when in ("before", "after")]
                row(case, name, found["pace"]["epochs"], found["pace"]["batch_examples"], f"{found['lr']:.1e}", *losses)


if __name__ == "__main__":
    main()
