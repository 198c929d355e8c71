import re

import pytest

from lehr.errors import LehrError
from lehr.params.base import parse_count, parse_size
from lehr.params.load import check_params, load_params
from lehr.pipeline.plan.build import make_plan, plan
from lehr.pipeline.project import Project
from lehr.pipeline.store.sources_lock import Lock

CASES = [
    ({"run": {}}, "run: unknown setting. Did you mean 'runs'?"),
    ({"runs": {"small": {"optimizer": {"lr": "fast"}}}}, "runs.small.optimizer.lr: should be a valid number"),
    ({"runs": {"small": {"optimizer": {"lr": -1}}}}, "runs.small.optimizer.lr: should be greater than 0"),
    ({"runs": {"small": {"optimizer": {"name": "adam"}}}}, "'adam' is not valid. Did you mean 'adamw'?"),
    ({"runs": {"small": {"seed": True}}}, "runs.small.seed: is not a switch"),
    ({"runs": {"small": {"tokens": "lots"}}}, "runs.small.tokens: 'lots' is not a token count"),
    ({"runs": {"small": {"tokens": 0}}}, "runs.small.tokens: must be above 0"),
    ({"runs": {"small": {"batch_tokens": 100}}}, "not a multiple of the context, 32. Try 96."),
    ({"runs": {"small": {"model": {"heads": 3}}}}, "runs.small.model.heads: must cut the width, 32"),
    ({"runs": {"small": {"model": 3}}}, "runs.small.model: should be a block of `key: value`, not 3."),
    (
        {"runs": {"small": {"tokenizer": "bpf"}}},
        "runs.small.tokenizer: there is no tokenizer 'bpf'. Did you mean 'bpe'?",
    ),
    ({"runs": {"small": {"mixture": {"note": 1}}}}, "runs.small.mixture.note: there is no source 'note'. Did you"),
    ({"runs": {"small": {"branch_points": ["1M"]}}}, "runs.small.branch_points: 1,000,000 is past the run's end"),
    ({"runs": {"0.5b": {}}}, "runs.0.5b: a name starts with a letter"),
    ({"defaults": {"tokenizer": "x"}}, "defaults.tokenizer: there is no tokenizer 'x'"),
    ({"runtime": {"devices": "all"}}, "It can also be 'auto'"),
    ({"sources": {"notes": {"path": "data/note.jsonl"}}}, "sources.notes.path: "),
    ({"tokenizers": {"bpe": {"train_on": ["note"]}}}, "tokenizers.bpe.train_on: there is no source 'note'"),
    ({"cooldowns": {"c": {"from": "smal", "tokens": 128}}}, "cooldowns.c.from: there is no model 'smal'. Did you"),
    ({"cooldowns": {"c": {"from": "small"}}}, "cooldowns.c.tokens: is required."),
    (
        {"cooldowns": {"c": {"from": "small", "at": 1000, "tokens": 128}}},
        "cooldowns.c.at: small saves no checkpoint at 1,024 tokens. The nearest that it saves is 1280.",
    ),
    ({"cooldowns": {"small": {"from": "small", "tokens": 128}}}, "cooldowns.small: runs.small has the same name"),
    ({"phases": {"a": {"from": "b"}, "b": {"from": "a"}}}, "these models start from each other"),
    ({"sft": {"t": {"from": "small", "pairs": "nowhere.jsonl"}}}, "sft.t.pairs: "),
]


def test_each_bad_setting_is_named_with_its_cause(sandbox):
    good = sandbox.params
    for change, message in CASES:
        sandbox.params = good
        with pytest.raises(LehrError, match=re.escape(message)):
            sandbox.set(**change).statuses()


def test_a_fault_in_defaults_is_reported_once_at_its_own_key():
    with pytest.raises(LehrError) as error:
        check_params({"defaults": {"sed": 1}, "runs": {"a": {}, "b": {}}})
    assert str(error.value) == "params.yaml: defaults.sed: unknown setting. Did you mean 'seed'?"


def test_blocks_merge_and_a_mixture_replaces():
    params = check_params(
        {
            "runtime": {"threads": 3},
            "defaults": {"mixture": {"a": 1}, "model": {"layers": 2, "width": 64}},
            "runs": {"r": {"mixture": {"b": 1}, "model": {"layers": 5}, "runtime": {"devices": 2}}, "bare": None},
        }
    )
    run = params.runs["r"]
    assert (run.mixture, run.model.layers, run.model.width) == ({"b": 1}, 5, 64)
    assert (run.runtime.threads, run.runtime.devices, params.runs["bare"].model.layers) == (3, 2, 2)


@pytest.mark.parametrize("written", [1000000, 1e6, "1e6", "1_000_000", "1M", "1000k", "0.001B"])
def test_counts(written):
    assert parse_count(written) == 1_000_000


@pytest.mark.parametrize("section", ["tokenizers", "sources"])
def test_a_section_that_a_run_needs_is_named_if_it_is_missing(tmp_path, section):
    (tmp_path / "notes.txt").write_text("Some notes.")
    sources = {"sources": {"notes": {"path": "notes.txt"}}}
    values = sources if section == "tokenizers" else {"tokenizers": {"bytes": {"kind": "bytes"}}}
    with pytest.raises(LehrError, match=rf"{section}: .*runs\.a .*`{section}: "):
        plan(check_params(values | {"runs": {"a": {}}}), Lock(Project(tmp_path, tmp_path / ".work")))


def test_sizes():
    assert [parse_size(each) for each in ("2GB", "1.5 MiB", 10)] == [2_000_000_000, 1_572_864, 10]


def test_tokens_a_parameter_count_all_parameters(sandbox):
    small = make_plan(sandbox.set(defaults={"tokens": "20x"}).project).models["small"]
    assert abs(small.training.curve.steps * small.training.batch_tokens - 20 * small.profile.parameters) <= 64


def test_yaml_is_read_as_dvc_reads_it(tmp_path):
    (tmp_path / "params.yaml").write_text("sources: {no: {path: x}}\nruns: {r: {optimizer: {lr: 3e-4}}}\n")
    params = load_params(tmp_path / "params.yaml")
    assert (list(params.sources), params.runs["r"].optimizer.lr) == (["no"], 3e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("runs:\n  a: &x {seed: 1}\n  b: *x\n", "line 2: YAML anchors"),
        ("runs:\n  a: {}\n  a: {}\n", "line 3: found duplicate key"),
        ("runs:\n\ta: {}\n", "Indent with spaces"),
        ("runs: " + "[" * 5000, "nested deeper"),
    ],
    ids=["anchor", "duplicate", "tab", "deep"],
)
def test_bad_yaml_names_its_line(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(LehrError, match=message):
        load_params(tmp_path / "params.yaml")
