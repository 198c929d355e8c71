"""The Python API's three verbs: build a project, score a model, and take the results as a table."""

import io
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML

from lehr.commands.init import init_project
from lehr.disk import write_text
from lehr.errors import LehrError
from lehr.params.load import check_params
from lehr.report.summary_file import load_summary, read_summary

if TYPE_CHECKING:
    import pandas as pd

    from lehr.inference.speaker import Speaker

_WRITTEN_HERE = "# lehr.build wrote this file, and will write it again. Delete this line to keep your own edits.\n"


def build(
    folder: str | Path = ".", params: Mapping[str, Any] | None = None, cores: int | None = None
) -> dict[str, Any]:
    """Run a project's pipeline as `snakemake --cores all` does, and return its summary.

    `params` are the contents of params.yaml, as a dictionary. Given those, it first makes the project if need be.
    """
    root = Path(folder).expanduser()
    if params is not None:
        _write_params(root, dict(params))
    elif not (root / "params.yaml").exists():
        raise LehrError(f"{root} has no params.yaml. Pass `params`, or make the project with `lehr init`.")
    command = [sys.executable, "-m", "snakemake", "--cores", str(cores or "all")]
    environment = {key: value for key, value in os.environ.items() if key != "DVC_ROOT"}
    errors = []
    # A notebook shows only what Python writes, so the output is passed on line by line.
    with subprocess.Popen(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as pipeline:
        assert pipeline.stdout is not None
        lines = io.TextIOWrapper(pipeline.stdout, encoding="utf-8", errors="replace")
        try:
            for line in lines:
                print(line, end="", flush=True)
                if line.startswith("error: "):
                    errors.append(line.removeprefix("error: ").strip())
        except KeyboardInterrupt:
            os.killpg(pipeline.pid, signal.SIGINT)  # As Ctrl-C would: each job saves a checkpoint, and stops.
            print(lines.read(), end="")
            raise
    if pipeline.returncode:
        raise LehrError("\n".join(errors) or "the pipeline failed, as the messages above say.")
    return read_summary(root / "results")


def _write_params(root: Path, params: dict[str, Any]) -> None:
    check_params(params, "params")
    text = io.StringIO()
    YAML(typ="rt").dump(json.loads(json.dumps(params, default=_plain)), text)  # A shared value would be an anchor.
    file = root / "params.yaml"
    if not file.exists():
        init_project(root)
    elif not file.read_bytes().startswith(_WRITTEN_HERE.encode()):
        raise LehrError(f"{file} was not written by lehr.build, so `params` does not replace it. Leave `params` out.")
    write_text(file, _WRITTEN_HERE + text.getvalue())


def _plain(value: Any) -> Any:
    """Convert a NumPy number, a mapping or a path to what JSON has."""
    if hasattr(value, "item"):
        return value.item()
    return dict(value) if isinstance(value, Mapping) else str(value)


def score(model: "str | Path | Speaker", text: str | Iterable[str], context: int | None = None) -> dict[str, Any]:
    """Score a model on a text, or on several, as the pipeline scores a validation set.

    The result has `bpb`, the bits per byte, with its `stderr`, and the other figures of a text score in summary.json.
    `context` limits the tokens that the model sees at once. The default is its own, up to 2,048.
    """
    from lehr.evaluate.scorer import Scorer
    from lehr.evaluate.tasks import text_score
    from lehr.inference.speaker import Speaker, load
    from lehr.train.ranks import Ranks

    is_several = isinstance(text, Iterable) and not isinstance(text, str)
    texts: list[Any] = list(text) if is_several else [text]
    if not all(isinstance(each, str) for each in texts):
        raise LehrError("the text must be a string, or a list of strings. For a file, pass what it holds.")
    texts = [each for each in texts if each]
    if not texts:
        raise LehrError("there is no text to score.")
    speaker = model if isinstance(model, Speaker) else load(model)
    if context is not None and not 1 <= context <= speaker.model.context:
        raise LehrError(f"context must be from 1 to the model's own, {speaker.model.context:,}.")
    ranks = Ranks(device=speaker.model.head_weight().device)
    scorer = Scorer(speaker.model, speaker.tokenizer, ranks, context or min(speaker.model.context, 2048))
    return text_score(scorer, texts).figures


def results(folder: str | Path = ".") -> "pd.DataFrame":
    """Return a project's results, given its folder or a summary.json, with a row for each model.

    The columns are those of scaling.csv, and then the settings in which the models differ.
    """
    from lehr.report.tables import data_frame

    path = Path(folder).expanduser()
    if (path / "params.yaml").exists():
        path /= "results/summary.json"
        if not path.exists():
            raise LehrError(f"{folder} has no results yet. Run the pipeline, as with lehr.build.")
    return data_frame(load_summary(path))
