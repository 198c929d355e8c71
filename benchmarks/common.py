"""What the benchmarks share: their flags, and a project whose stages run without an engine."""

import argparse
import contextlib
import json
import os
from pathlib import Path

from ruamel.yaml import YAML

from lehr.pipeline.engines import check, plan_for_dvc
from lehr.pipeline.project import Project
from lehr.pipeline.runner import run_stage
from lehr.pipeline.scaffold import init_project

REPOSITORY = Path(__file__).resolve().parent.parent


def parser(description):
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    data = os.environ.get("LEHR_DATA", REPOSITORY.parent / "shared/data")
    flags.add_argument("--data", type=lambda path: Path(path).resolve(), default=str(data), help="The real data.")
    return flags


def project(root, params):
    """A project with these params, planned."""
    if not (root / "params.yaml").exists():
        init_project(root)
    YAML().dump(json.loads(json.dumps(params)), root / "params.yaml")
    plan_for_dvc(made := Project(root, root / ".work"))
    return made


def build(root, params, until=None):
    """Run the stages in this process, up to but not including the one named `until`."""
    with contextlib.chdir(project(root, params).root):
        for stage in check(made := Project(root, root / ".work"))[1]:
            if stage == until:
                return None
            run_stage(made, stage)
    return json.loads((root / "results/summary.json").read_text())


def table(heading, rows):
    for cells in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print()
