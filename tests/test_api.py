import re

from helpers import REPOSITORY

import lehr


def test_the_documented_api_is_the_one_that_imports():
    table = (REPOSITORY / "docs/formats.md").read_text().partition("## The Python API")[2]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    assert set(re.findall(r"`(\w+)", first_cells)) == set(lehr.__all__)
    assert all(callable(getattr(lehr, name)) for name in lehr.__all__)


def test_help_imports_nothing_heavy(sandbox):
    script = "import sys, lehr.cli; assert not {'torch', 'numpy', 'pydantic', 'rich'} & set(sys.modules)"
    sandbox.run("python", "-c", script)
