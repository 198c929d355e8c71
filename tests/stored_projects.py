"""The projects that releases stored, as commits ccac724 and 13d81cb left them."""

import shutil
from pathlib import Path

from helpers import Sandbox

from lehr.params.load import read_yaml

FIRST = Path(__file__).parent / "stored" / "format-1"
LATER = Path(__file__).parent / "stored" / "format-1-13d81cb"


def copy_of(project, tmp_path):
    root = shutil.copytree(project, tmp_path / "project")
    return Sandbox(root, read_yaml(root / "params.yaml"), fill=False)
