"""One side of a race: the pipeline of whichever checkout is on PYTHONPATH, which waits for a line before each turn."""

import json
import sys
from pathlib import Path

from common import build

from lehr.train.loop import Loop

write_rows = Loop._write_rows


def write_rows_and_wait(loop):
    """The loop's clock stands still while it logs."""
    write_rows(loop)
    print(json.dumps({"done": loop.step / loop.timeline.last}), flush=True)
    sys.stdin.readline()


Loop._write_rows = write_rows_and_wait
sys.stdin.readline()
project = Path(sys.argv[1])
score = build(project, json.loads(sys.argv[2]))["models"]["race"]["bpb"]
facts = json.loads((project / "results/models/race/manifest.json").read_text())["facts"]
print(json.dumps(facts | {"bpb": score}), flush=True)
