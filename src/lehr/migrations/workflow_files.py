"""The workflow files that each release gave its projects. Their hashes tell lehr's lines from the owner's."""

import hashlib
from typing import Any

RELEASED = {
    "Snakefile": [(15, "faddd4552770f544"), (34, "e403383b108c2c04"), (30, "0d9114e3403da865")],
    ".gitignore": [
        (17, "9de4a696f18e5c11"),
        (17, "a96b426d3910b1cf"),
        (11, "d494d9e2b7e7af05"),
        (10, "7e2173ac7b330854"),
    ],
    "profiles/default/config.yaml": [(7, "f82cc2d1a6d5754b")],
    "profiles/slurm/config.yaml": [(12, "0448e2ddc5ab55cf"), (12, "1940407fdcf4bbe2"), (12, "aa9f6ecf6dcb69cb")],
    "workflow/envs/lehr.yaml": [(10, "c021e7fbe2c44598")],
    "workflow/plots/lines.json": [(14, "0e1f639f9fa8af3d")],
    "workflow/plots/scatter.json": [(16, "4002406c08e39084")],
}
"""The `signature` of each version of each file that a project gets, today's first.

A new version must change a line, and not only add some. Or a copy from which the owner has deleted the added lines
would pass for the earlier version, and get them back.
"""
COPIED_RULES = {
    "workflow/rules/data.smk": [(85, "d488b5038719e00e"), (80, "d3018283d5b0cc3b")],
    "workflow/rules/training.smk": [(39, "6ebdc459975eebb0"), (36, "a33787fe1e834c69")],
    "workflow/rules/tuning.smk": [(28, "d7c8040e66010988"), (18, "91bbd00be708a7d9")],
    "workflow/rules/results.smk": [(60, "48f9476739ea7d87"), (18, "1e102fa4fa54f79a")],
}
"""The same for the rules, of which every project had a copy."""
STAMP = "workflow/stamp.json"
"""It held the text of those copies, for a merge."""
DVC_CHECKSUMS = {"a892bcc84d28552ce91f7621b080d8e3", "3b13b45ef8db77ec67d5bc0b3b7f2bde"}
"""Those of the stages in each dvc.yaml that did not record its own."""


def signature(lines: list[bytes]) -> tuple[int, str]:
    """Return the number of some lines, and their hash."""
    return len(lines), hashlib.sha256(b"\n".join(lines)).hexdigest()[:16]


def with_todays_lines(name: str, saved: bytes, today: bytes) -> bytes | None:
    """Put today's text in place of a release's, between the owner's lines. Return None if a line of lehr's is edited.

    These are bytes, since an editor may have saved a comment in any encoding. Windows' line ends alone are no edit.
    """
    lines = saved.splitlines()
    line_end = b"\r\n" if b"\r\n" in saved else b"\n"
    for length, checksum in RELEASED[name]:
        for start in range(len(lines) - length + 1):
            if signature(lines[start : start + length]) == (length, checksum):
                return line_end.join([*lines[:start], *today.splitlines(), *lines[start + length :], b""])
    return None


def has_copied_rules(snakefile: bytes) -> bool:
    """Whether a Snakefile is one that makes the plan itself, for rules in the project."""
    return b"Workflow(" in snakefile


def name_defaults_file(variables: list[Any], file: str) -> None:
    """Put a file into dvc.yaml's `vars`, in place of the sections' defaults, which the first release listed there."""
    for index, entry in enumerate(variables):
        if isinstance(entry, dict) and "sources" in entry:
            variables[index] = file
