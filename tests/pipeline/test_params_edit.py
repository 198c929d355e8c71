"""What `lehr sweep` and `lehr size` do to the text of params.yaml."""

import pytest

from lehr.commands.init import presets
from lehr.commands.params_edit import add_entries
from lehr.errors import LehrError


def edited(folder, text, entries, comment="", encoding="utf-8"):
    (file := folder / "params.yaml").write_bytes(text.encode(encoding))
    add_entries(file, {"runs": entries}, comment)
    return file.read_bytes().decode(encoding)


@pytest.mark.parametrize(
    ("above", "below"),
    [
        ("runs:   # None yet.\n", "\nsft: {}\n"),
        ("runs:\n  a:  # Mine.\n", "\nsft: {}\n"),
        ("runs:\n  a:\n    branch_points:\n    - 1M  # Mine.\n", "sft: {}\n"),
        ("runs:\n  a:\n    branch_points:\n      - '1M'\n\n  # Mine.\n  c: {lr: 3e-4, recipe: null}\n", ""),
        ("# Top. 🦊\n---\nx: { y: True }\nruns:\n  a: {}\n", "\n# Next.\nsft: {\n  t: {}  # Mine.\n}\n"),
    ],
)
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_an_entry_is_added_and_all_else_stays(tmp_path, above, below, encoding, end):
    written = edited(tmp_path, (above + below).replace("\n", end), {"b": {"seed": 1}}, encoding=encoding)
    assert written == f"{above}  b: {{seed: 1}}\n{below}".replace("\n", end)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("sft: {}", "sft: {}\n\nruns:\n  b: {}\n"),
        ("runs: {}  # None yet.\n", "runs:     # None yet.\n  b: {}\n"),
        ("runs: {a: {}}\n", "runs: {a: {}, b: {}}\n"),
        ("runs:\n    a:\n        seed: 1\n", "runs:\n    a:\n        seed: 1\n    b: {}\n"),
    ],
)
def test_an_entry_goes_into_any_layout(tmp_path, before, after):
    assert edited(tmp_path, before, {"b": {}}) == after


def test_entries_that_share_a_block_get_no_anchor(tmp_path):
    model = {"width": 8}
    written = edited(tmp_path, "runs:\n", {"a": {"model": model}, "b": {"model": model}})
    assert written == "runs:\n  a: {model: {width: 8}}\n  b: {model: {width: 8}}\n"


@pytest.mark.parametrize("preset", presets())
def test_a_preset_keeps_every_line(tmp_path, preset):
    text = presets()[preset].read_text()
    assert edited(tmp_path, text, {"more": {}}).replace("  more: {}\n", "").startswith(text)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "runs:\n  a:  # Mine.\n    model:\n      width: 16  # Thin.\n    seed: 1\n  b: {}\n",
            "runs:\n  # Note: new\n  a:  # Mine.\n    model:\n      width: 64  # Thin.\n      layers: 2\n    seed: 1\n"
            "    tokens: 5\n  b: {}\n",
        ),
        (
            "runs:\r\n  # Note: old\r\n  a: {tokens: 1M, model: {width: 8}}\r\n",
            "runs:\r\n  # Note: new\r\n  a: {tokens: 5, model: {width: 64, layers: 2}}\r\n",
        ),
        ("runs:\n  a:\n  b:\n", "runs:\n  # Note: new\n  a: {model: {width: 64, layers: 2}, tokens: 5}\n  b:\n"),
        ("runs: {a: {}}", "runs: {a: {model: {width: 64, layers: 2}, tokens: 5}}\n"),
    ],
)
def test_values_are_set_in_place_and_comments_stay(tmp_path, before, after):
    assert edited(tmp_path, before, {"a": {"model": {"width": 64, "layers": 2}, "tokens": 5}}, "Note: new") == after


@pytest.mark.parametrize("text", ["sft: {}\n...\n", "runs:\n  a: {  # Mine.\n    seed: 1\n  }\n"])
def test_a_file_that_would_be_harmed_is_left_alone(tmp_path, text):
    with pytest.raises(LehrError, match=r"params\.yaml .* --dry-run"):
        edited(tmp_path, text, {"b": {}})
    assert (tmp_path / "params.yaml").read_text() == text
