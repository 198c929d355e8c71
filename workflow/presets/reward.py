"""Writes the data of the `reward` preset: sums of two numbers, of which none is in two files."""

import json
import random
from pathlib import Path

draw = random.Random(0)
sums = [(a, b) for a in range(10, 100) for b in range(10, 100)]
draw.shuffle(sums)


def careless(a: int, b: int) -> int:
    """Add as a pupil does who mostly forgets to carry."""
    forgets = a % 10 + b % 10 >= 10 and draw.random() < 0.7
    return a + b - 10 * forgets


def write(name: str, rows: list[dict[str, str]]) -> None:
    """Write a file of the project, unless it has one of that name."""
    file = Path("data", name)
    file.parent.mkdir(exist_ok=True)
    if not file.exists():
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))


worked = [f"{a}+{b}={careless(a, b)}" for a, b in sums[:5600]]
write("homework.jsonl", [{"text": " ".join(worked[start : start + 8])} for start in range(0, len(worked), 8)])
write("replies.jsonl", [{"prompt": f"{a}+{b}=", "completion": str(careless(a, b))} for a, b in sums[5600:6100]])
write("sums.jsonl", [{"question": f"{a}+{b}=", "answer": str(a + b)} for a, b in sums[6100:]])
